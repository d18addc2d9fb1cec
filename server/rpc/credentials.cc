// On gRPC's C core, since its C++ layer checks calls only on connections with TLS, and a token is
// also of use behind a mesh that has its own.

#include "server/rpc/credentials.h"

#include <grpc/credentials.h>
#include <grpc/grpc_security.h>
#include <grpcpp/security/server_credentials.h>
#include <openssl/crypto.h>

#include <span>
#include <string_view>

#include "absl/strings/match.h"

namespace lossd::server {
namespace {

struct Demands {
  std::string token;
  bool certificate = false;
  std::function<void()> on_refusal;
};

std::string_view TextOf(const grpc_slice& slice) {
  return {reinterpret_cast<const char*>(GRPC_SLICE_START_PTR(slice)), GRPC_SLICE_LENGTH(slice)};
}

// Empty if there is none.
std::string_view ValueOf(std::span<const grpc_metadata> headers, std::string_view key) {
  for (const grpc_metadata& header : headers) {
    if (TextOf(header.key) == key) return TextOf(header.value);
  }
  return {};
}

// The handshake has already refused one that the authority did not sign.
bool HasCertificate(const grpc_auth_context* peer) {
  grpc_auth_property_iterator found =
      grpc_auth_context_find_properties_by_name(peer, GRPC_X509_PEM_CERT_PROPERTY_NAME);
  return grpc_auth_property_iterator_next(&found) != nullptr;
}

// Null if the call may go on.
const char* Refusal(const Demands& demands, const grpc_auth_context* peer,
                    std::span<const grpc_metadata> headers) {
  if (ValueOf(headers, ":path").starts_with("/grpc.health.v1.Health/")) return nullptr;
  if (demands.certificate && !HasCertificate(peer)) {
    return "the server needs a client certificate.\n"
           "Fix: connect with one that its --tls_client_ca has signed.";
  }
  const std::string_view authorization = ValueOf(headers, "authorization");
  if (demands.token.empty() || Bears(authorization, demands.token)) return nullptr;
  return authorization.empty()
             ? "the server needs a token.\nFix: pass its token, or set LOSSD_TOKEN."
             : "the token is not the server's.\nFix: pass the token that it was started with.";
}

void Process(void* state, grpc_auth_context* peer, const grpc_metadata* headers, size_t count,
             grpc_process_auth_metadata_done_cb done, void* call) {
  const auto& demands = *static_cast<Demands*>(state);
  const char* const refusal = Refusal(demands, peer, {headers, count});
  if (refusal != nullptr) demands.on_refusal();
  done(call, nullptr, 0, nullptr, 0,
       refusal == nullptr ? GRPC_STATUS_OK : GRPC_STATUS_UNAUTHENTICATED, refusal);
}

grpc_server_credentials* NewTransport(const Security& security) {
  if (security.certificate.empty()) return grpc_insecure_server_credentials_create();
  grpc_ssl_pem_key_cert_pair own = {security.key.c_str(), security.certificate.c_str()};
  const bool is_mutual = !security.client_authority.empty();
  // Requested and not required, so that a health check needs none.
  return grpc_ssl_server_credentials_create_ex(
      is_mutual ? security.client_authority.c_str() : nullptr, &own, 1,
      is_mutual ? GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_AND_VERIFY
                : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE,
      nullptr);
}

class Credentials final : public grpc::ServerCredentials {
 public:
  Credentials(const Security& security, std::function<void()> on_refusal)
      : ServerCredentials(NewTransport(security)) {
    if (security.token.empty() && security.client_authority.empty()) return;
    grpc_server_credentials_set_auth_metadata_processor(
        c_creds(),
        {Process, [](void* state) { delete static_cast<Demands*>(state); },
         new Demands{security.token, !security.client_authority.empty(), std::move(on_refusal)}});
  }
};

}  // namespace

bool Bears(std::string_view authorization, const std::string& token) {
  constexpr std::string_view kScheme = "Bearer ";
  return authorization.size() == kScheme.size() + token.size() &&
         absl::StartsWithIgnoreCase(authorization, kScheme) &&
         CRYPTO_memcmp(&authorization[kScheme.size()], token.data(), token.size()) == 0;
}

std::shared_ptr<grpc::ServerCredentials> MakeCredentials(const Security& security,
                                                         std::function<void()> on_refusal) {
  return std::make_shared<Credentials>(security, std::move(on_refusal));
}

}  // namespace lossd::server
