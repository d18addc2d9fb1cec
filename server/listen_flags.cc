#include "server/listen_flags.h"

#include <openssl/pem.h>
#include <spdlog/spdlog.h>

#include <algorithm>

#include "absl/flags/flag.h"
#include "common/address.h"
#include "common/macros.h"
#include "common/secrets.h"
#include "common/text.h"
#include "server/durations.h"
#include "server/framework/options.h"
#include "server/machine.h"

ABSL_FLAG(std::string, listen, "127.0.0.1:50051",
          "HOST:PORT, where port 0 picks one, or unix:PATH.");
ABSL_FLAG(bool, shared_memory, false,
          "With --listen=unix:PATH, let clients pass large tensors through shared memory.");
ABSL_FLAG(std::string, token_file, "",
          "A file with the token that clients must send. Without it, LOSSD_TOKEN is used if set.");
ABSL_FLAG(std::string, tls_cert, "", "The server's certificate chain, in PEM. It turns TLS on.");
ABSL_FLAG(std::string, tls_key, "", "Its private key, in PEM, with no password.");
ABSL_FLAG(std::string, tls_client_ca, "", "Clients need a certificate that this one has signed.");
ABSL_FLAG(bool, allow_unauthenticated, false,
          "With neither a token nor --tls_client_ca, let in other users, and other machines.");
ABSL_FLAG(absl::Duration, stall_timeout, absl::Seconds(30),
          "How long a stream may send or take next to nothing before it is cancelled.");
ABSL_FLAG(absl::Duration, max_connection_age, absl::ZeroDuration(),
          "When clients are asked to connect again, and so to look for new servers. 0 is never.");
ABSL_FLAG(std::optional<int>, max_connections, std::nullopt,
          "Further connections are closed. By default 4096, if it may open that many files.");
ABSL_FLAG(int, max_streams, lossd::server::ListenOptions().max_streams,
          "The open requests on one connection. Further ones wait in the client.");
ABSL_FLAG(std::string, message_limit, "16MiB",
          "The largest message that it takes. Streams have no limit.");
ABSL_FLAG(
    std::string, buffer_limit, "",
    "The host's memory for messages on their way in and out. By default, 10% of the machine's.");

namespace lossd::server {
namespace {

// A client holds some open for good: its lease, and a watch on the server's health.
constexpr int kLeastStreams = 4;

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// Null if `pem` holds none.
template <class T>
Owned<T> ReadPem(const std::string& pem, T* (*read)(BIO*, T**, pem_password_cb*, void*),
                 void (*release)(T*)) {
  const Owned<BIO> source(BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())), BIO_vfree);
  const auto no_password = [](char*, int, int, void*) { return -1; };
  return {read(source.get(), nullptr, no_password, nullptr), release};
}

Violation BadFlag(const std::string& flag, const std::string& problem, const std::string& fix) {
  return {.reason = reason::kInvalidOption,
          .arguments = {flag},
          .message = flag + " " + problem + ".",
          .fix = fix};
}

// gRPC would only say that it cannot listen.
Status CheckTls(const Security& security) {
  if (security.certificate.empty() && security.key.empty() && security.client_authority.empty())
    return Ok{};
  const Owned<X509> certificate = ReadPem(security.certificate, PEM_read_bio_X509, X509_free);
  const Owned<EVP_PKEY> key = ReadPem(security.key, PEM_read_bio_PrivateKey, EVP_PKEY_free);
  if (certificate == nullptr)
    return BadFlag("--tls_cert", "gives no certificate", "name a PEM file with the server's.");
  if (key == nullptr || X509_check_private_key(certificate.get(), key.get()) != 1) {
    return BadFlag("--tls_key", "does not give the key of --tls_cert",
                   "name a PEM file with that key, without a password.");
  }
  if (!security.client_authority.empty() &&
      ReadPem(security.client_authority, PEM_read_bio_X509, X509_free) == nullptr) {
    return BadFlag("--tls_client_ca", "gives no certificate",
                   "name a PEM file with the authority's.");
  }
  return Ok{};
}

Status CheckExposure(const std::string& address, const Security& security) {
  if (IsLocalAddress(address)) return Ok{};
  if (!security.token.empty() && security.certificate.empty())
    spdlog::warn("without --tls_cert, the token crosses the network as plain text");
  if (!security.token.empty() || !security.client_authority.empty()) return Ok{};
  if (absl::GetFlag(FLAGS_allow_unauthenticated)) return Ok{};
  return BadFlag("--listen",
                 "is " + Quote(address) + ", where anyone could use or delete the tensors",
                 "set LOSSD_TOKEN, --token_file or --tls_client_ca; or, on a network that you "
                 "trust, pass --allow_unauthenticated.");
}

Result<int64_t> MessageLimit() {
  const std::string text = absl::GetFlag(FLAGS_message_limit);
  const int64_t limit = ParseBytes(text).value_or(0);
  if (limit >= 2 << 20 && limit <= 1 << 30) return limit;
  return BadOption("--message_limit", Quote(text), "a size from 2MiB to 1GiB",
                   "write it like 64MiB.");
}

// Half is for requests, where there must be room for the largest message beside the others.
Result<int64_t> BufferLimit(int64_t message_limit) {
  const int64_t least = 4 * message_limit;
  const std::string text = absl::GetFlag(FLAGS_buffer_limit);
  if (text.empty()) return std::max(least, UsableMemory() / 10);
  const int64_t limit = ParseBytes(text).value_or(0);
  if (limit >= least) return limit;
  return BadOption("--buffer_limit", Quote(text), "a size of at least " + FormatBytes(least),
                   "make it four times --message_limit or more, and write it like 256MiB.");
}

// Each connection and shared region takes a file descriptor, and must leave some for checkpoints.
Status LimitSockets(ListenOptions& options) {
  constexpr int kOtherFiles = 128;
  const int files = OpenFileLimit();
  const int room = std::max(files - kOtherFiles, files / 4) / (options.shared_memory ? 2 : 1);
  options.max_regions = std::min(options.max_regions, room);
  options.max_connections =
      absl::GetFlag(FLAGS_max_connections).value_or(std::min(options.max_connections, room));
  if (options.max_connections < 1 || options.max_connections > room) {
    return BadOption("--max_connections", std::to_string(options.max_connections),
                     absl::StrCat("from 1 to ", room, ", as lossd may open ", files, " files"),
                     "leave it out, or raise the hard limit that ulimit -Hn shows.");
  }
  options.max_streams = absl::GetFlag(FLAGS_max_streams);
  if (options.max_streams >= kLeastStreams) return Ok{};
  return BadOption("--max_streams", std::to_string(options.max_streams),
                   absl::StrCat("at least ", kLeastStreams), "raise it.");
}

}  // namespace

Result<ListenOptions> ListenOptionsFromFlags() {
  ListenOptions options = {.address = absl::GetFlag(FLAGS_listen),
                           .shared_memory = absl::GetFlag(FLAGS_shared_memory)};
  Security& security = options.security;
  LOSSD_ASSIGN_OR_RETURN(security.token, ReadToken(absl::GetFlag(FLAGS_token_file)));
  LOSSD_ASSIGN_OR_RETURN(security.certificate,
                         ReadFlagFile("--tls_cert", absl::GetFlag(FLAGS_tls_cert)));
  LOSSD_ASSIGN_OR_RETURN(security.key, ReadFlagFile("--tls_key", absl::GetFlag(FLAGS_tls_key)));
  LOSSD_ASSIGN_OR_RETURN(security.client_authority,
                         ReadFlagFile("--tls_client_ca", absl::GetFlag(FLAGS_tls_client_ca)));
  LOSSD_RETURN_IF_ERROR(CheckTls(security));
  LOSSD_RETURN_IF_ERROR(CheckExposure(options.address, security));
  security.own_user_only = security.token.empty() && security.client_authority.empty() &&
                           !absl::GetFlag(FLAGS_allow_unauthenticated);
  LOSSD_ASSIGN_OR_RETURN(options.stall_timeout, DurationOf(FLAGS_stall_timeout, Zero::kRefused));
  LOSSD_ASSIGN_OR_RETURN(options.max_connection_age,
                         DurationOf(FLAGS_max_connection_age, Zero::kAllowed));
  LOSSD_ASSIGN_OR_RETURN(options.message_limit, MessageLimit());
  LOSSD_ASSIGN_OR_RETURN(options.buffer_limit, BufferLimit(options.message_limit));
  LOSSD_RETURN_IF_ERROR(LimitSockets(options));
  return options;
}

}  // namespace lossd::server
