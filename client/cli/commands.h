#ifndef LOSSD_CLIENT_CLI_COMMANDS_H_
#define LOSSD_CLIENT_CLI_COMMANDS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "lossd/client.h"

namespace lossd::cli {

// The flags that commands read. main.cc documents them.
struct Flags {
  std::string pool;
  std::string device;
  std::string origin;
  bool replace = false;
  std::string dtype;
  std::string init;
  uint64_t seed = 0;
  std::vector<std::string> wrt;
  std::string keep;
  std::string on_mismatch;
  std::string out;
  bool markdown = false;
  bool force = false;
  bool sharded = false;
};

struct Invocation {
  Client& client;
  std::vector<std::string> words;  // After the command's name, and as many as it takes.
  Flags flags;
};

// Empty if it was left out.
inline std::string OptionalWord(const Invocation& invocation, size_t index) {
  return index < invocation.words.size() ? invocation.words[index] : "";
}

Status RunStatus(const Invocation& invocation);
Status RunOps(const Invocation& invocation);

Status RunTop(const Invocation& invocation);
Status RunDrop(const Invocation& invocation);

Status RunList(const Invocation& invocation);
Status RunPut(const Invocation& invocation);
Status RunCreate(const Invocation& invocation);
Status RunGet(const Invocation& invocation);
Status RunMove(const Invocation& invocation);
Status RunReplicate(const Invocation& invocation);
Status RunShard(const Invocation& invocation);
Status RunDelete(const Invocation& invocation);
Status RunSave(const Invocation& invocation);
Status RunCheckpoints(const Invocation& invocation);
Status RunRestore(const Invocation& invocation);
Status RunDiscard(const Invocation& invocation);

Status RunCompute(const Invocation& invocation);
Status RunVerify(const Invocation& invocation);

// From the words OP WORD...
Result<Call> MakeCall(const std::vector<std::string>& words, const Flags& flags);

// One or two calls of each op, with gradients, that need no file.
std::vector<Call> BuiltInCalls();

}  // namespace lossd::cli

#endif  // LOSSD_CLIENT_CLI_COMMANDS_H_
