#include <array>
#include <iostream>

#include "absl/flags/flag.h"
#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/cli/words.h"
#include "common/flags.h"
#include "common/macros.h"
#include "common/secrets.h"
#include "common/text.h"

ABSL_FLAG(std::string, server, "127.0.0.1:50051",
          "The server's HOST:PORT or unix:PATH, or several IP:PORT with commas between.");
ABSL_FLAG(bool, balance, false, "Take turns among the servers that --server resolves to.");
ABSL_FLAG(std::string, token_file, "",
          "A file with the server's token. Without it, LOSSD_TOKEN is used if set.");
ABSL_FLAG(bool, tls, false, "Use TLS, as any of the --tls_ flags also does.");
ABSL_FLAG(std::string, tls_ca, "",
          "The authority that signed the server's certificate, if no public one did.");
ABSL_FLAG(std::string, tls_cert, "", "This client's certificate, if the server asks for one.");
ABSL_FLAG(std::string, tls_key, "", "Its private key.");
ABSL_FLAG(std::string, tls_server_name, "",
          "The name in the server's certificate, if not --server's.");
ABSL_FLAG(std::string, job, "",
          "Whose residents and checkpoints to use. Without it, LOSSD_JOB is used if set.");
ABSL_FLAG(std::string, pool, "", "Pins the request to a pool.");
ABSL_FLAG(absl::Duration, timeout, absl::InfiniteDuration(), "For each request, such as 30s.");
ABSL_FLAG(std::string, device, "", "put, create, compute: the device, such as cpu:1.");
ABSL_FLAG(bool, sharded, false, "put, create: cut the rows over the pool's devices.");
ABSL_FLAG(std::string, origin, "", "put, create, --keep: text that errors quote for the tensor.");
ABSL_FLAG(bool, replace, false, "put, create, --keep: take the name from a tensor that has it.");
ABSL_FLAG(std::string, dtype, "float32", "create: the type of the elements.");
ABSL_FLAG(std::string, init, "zeros",
          "create: zeros, ones, constant (value), uniform (low, high) or normal (mean, std).");
ABSL_FLAG(uint64_t, seed, 0, "create: the seed.");
ABSL_FLAG(std::vector<std::string>, wrt, {},
          "compute, verify: the arguments whose gradients are wanted.");
ABSL_FLAG(std::string, keep, "", "compute: keep the output on the server, under this name.");
ABSL_FLAG(std::string, on_mismatch, "error", "compute: error, or copy misplaced arguments.");
ABSL_FLAG(std::string, out, "", "compute: write the results to this .safetensors or .npy file.");
ABSL_FLAG(bool, force, false, "restore, drop: even what another client is training.");
ABSL_FLAG(bool, markdown, false, "ops: print the reference as Markdown.");

namespace lossd::cli {
namespace {

struct Command {
  const char* name;
  const char* words;
  size_t least_words;
  size_t most_words;
  Status (*run)(const Invocation&);
  const char* summary;
};

constexpr std::array<Command, 18> kCommands = {{
    {"status", "", 0, 0, RunStatus, "Show the devices, their memory, and the pools."},
    {"top", "", 0, 0, RunTop, "Show each job's memory, time and clients."},
    {"drop", "JOB", 1, 1, RunDrop, "Delete a job's residents and state."},
    {"ops", "[OP]", 0, 1, RunOps, "List the ops, or show one."},
    {"list", "[PREFIX]", 0, 1, RunList, "List the resident tensors."},
    {"put", "NAME FILE", 2, 2, RunPut, "Upload a tensor."},
    {"create", "NAME SHAPE [OPTION=VALUE...]", 2, SIZE_MAX, RunCreate, "Make one on the server."},
    {"get", "NAME [FILE]", 1, 2, RunGet, "Show one, or download it."},
    {"move", "NAME DEVICE", 2, 2, RunMove, "Move one."},
    {"replicate", "NAME [POOL]", 1, 2, RunReplicate, "Copy one to each device of a pool."},
    {"shard", "NAME [POOL]", 1, 2, RunShard, "Cut one's rows over the devices of a pool."},
    {"delete", "NAME", 1, 1, RunDelete, "Delete one."},
    {"save", "[NAME]", 0, 1, RunSave, "Save a checkpoint."},
    {"checkpoints", "", 0, 0, RunCheckpoints, "List the checkpoints, oldest first."},
    {"restore", "[NAME|FOLDER]", 0, 1, RunRestore, "Restore one, by default the newest."},
    {"discard", "NAME|FOLDER", 1, 1, RunDiscard, "Delete one from the disk."},
    {"compute", "OP WORD...", 1, SIZE_MAX, RunCompute, "Run an op."},
    {"verify", "[OP WORD...]", 0, SIZE_MAX, RunVerify,
     "Compare every device's bits, on a call or a built-in set."},
}};

std::string Usage() {
  std::string usage = "Usage: lossctl COMMAND [FLAGS]\n\n";
  for (const Command& command : kCommands) {
    absl::StrAppendFormat(&usage, "  %-11s %-29s %s\n", command.name, command.words,
                          command.summary);
  }
  return usage + R"(
A FILE is x.npy, x.safetensors or x.safetensors:KEY. A WORD is ARGUMENT=FILE, ARGUMENT=@RESIDENT,
OPTION=VALUE, or a .safetensors file whose keys are arguments. For example:

  lossctl compute cross_entropy input=logits.npy target=labels.npy weight=@class_weight \
      label_smoothing=0.1 --wrt=input --out=result.safetensors)";
}

Flags ReadFlags() {
  return {.pool = absl::GetFlag(FLAGS_pool),
          .device = absl::GetFlag(FLAGS_device),
          .origin = absl::GetFlag(FLAGS_origin),
          .replace = absl::GetFlag(FLAGS_replace),
          .dtype = absl::GetFlag(FLAGS_dtype),
          .init = absl::GetFlag(FLAGS_init),
          .seed = absl::GetFlag(FLAGS_seed),
          .wrt = absl::GetFlag(FLAGS_wrt),
          .keep = absl::GetFlag(FLAGS_keep),
          .on_mismatch = absl::GetFlag(FLAGS_on_mismatch),
          .out = absl::GetFlag(FLAGS_out),
          .markdown = absl::GetFlag(FLAGS_markdown),
          .force = absl::GetFlag(FLAGS_force),
          .sharded = absl::GetFlag(FLAGS_sharded)};
}

Result<std::optional<Tls>> TlsFromFlags() {
  Tls tls = {.server_name = absl::GetFlag(FLAGS_tls_server_name)};
  LOSSD_ASSIGN_OR_RETURN(tls.ca, ReadFlagFile("--tls_ca", absl::GetFlag(FLAGS_tls_ca)));
  LOSSD_ASSIGN_OR_RETURN(tls.cert, ReadFlagFile("--tls_cert", absl::GetFlag(FLAGS_tls_cert)));
  LOSSD_ASSIGN_OR_RETURN(tls.key, ReadFlagFile("--tls_key", absl::GetFlag(FLAGS_tls_key)));
  if (tls.cert.empty() != tls.key.empty())
    return UsageError("only one of --tls_cert and --tls_key is given.", "give both, or neither.");
  const bool is_on = absl::GetFlag(FLAGS_tls) || !(tls.ca + tls.cert + tls.server_name).empty();
  return is_on ? std::optional(tls) : std::nullopt;
}

Result<Client> Connect() {
  ClientOptions options = {.pool = absl::GetFlag(FLAGS_pool),
                           .on_progress = ProgressPrinter(),
                           .balance = absl::GetFlag(FLAGS_balance)};
  if (const std::string job = absl::GetFlag(FLAGS_job); !job.empty()) options.job = job;
  options.timeout = absl::ToChronoMilliseconds(absl::GetFlag(FLAGS_timeout));
  LOSSD_ASSIGN_OR_RETURN(options.token, ReadToken(absl::GetFlag(FLAGS_token_file)));
  LOSSD_ASSIGN_OR_RETURN(options.tls, TlsFromFlags());
  return Client(absl::GetFlag(FLAGS_server), std::move(options));
}

Status Run(const std::string& name, const std::vector<std::string>& words) {
  std::vector<std::string> names;
  for (const Command& command : kCommands) {
    names.emplace_back(command.name);
    if (name != command.name) continue;
    if (words.size() < command.least_words || words.size() > command.most_words) {
      return UsageError(name + " got the wrong number of words.",
                        absl::StrFormat("write lossctl %s %s", name, command.words));
    }
    LOSSD_ASSIGN_OR_RETURN(Client client, Connect());
    return command.run({client, words, ReadFlags()});
  }
  return UsageError("there is no command " + Quote(name) + ".", SuggestName(name, names));
}

}  // namespace
}  // namespace lossd::cli

int main(int argc, char** argv) {
  const std::vector<std::string> words =
      lossd::ParseFlags(argc, argv, lossd::cli::Usage(),
                        {.paths = {"server", "token_file", "tls_ca", "tls_cert", "tls_key", "out"},
                         .lists = {"wrt"},
                         .texts = {"origin", "keep"}});
  if (words.empty()) {
    std::cerr << lossd::cli::Usage() << "\n\nlossctl --help lists the flags.\n";
    return EXIT_FAILURE;
  }
  const lossd::Status status = lossd::cli::Run(words[0], {words.begin() + 1, words.end()});
  if (!status.ok()) std::cerr << "lossctl: " << status.error().Message() << '\n';
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}
