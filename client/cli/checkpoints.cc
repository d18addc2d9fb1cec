// The commands on checkpoints.

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "common/macros.h"
#include "common/names.h"
#include "common/text.h"

namespace lossd::cli {
namespace {

Status Print(const std::vector<Checkpoint>& checkpoints) {
  Table table = {{"NAME", "FOLDER", "SIZE"}};
  for (const Checkpoint& each : checkpoints)
    table.push_back({each.name, each.folder, FormatBytes(each.size_bytes)});
  PrintTable(table);
  return Ok{};
}

}  // namespace

Status RunSave(const Invocation& invocation) {
  LOSSD_ASSIGN_OR_RETURN(const Checkpoint saved,
                         invocation.client.SaveCheckpoint(OptionalWord(invocation, 0)));
  return Print({saved});
}

Status RunCheckpoints(const Invocation& invocation) {
  LOSSD_ASSIGN_OR_RETURN(const auto checkpoints, invocation.client.ListCheckpoints());
  return Print(checkpoints);
}

Status RunRestore(const Invocation& invocation) {
  // It is most likely a variable that was not set, and must not mean the newest.
  if (!invocation.words.empty() && invocation.words[0].empty()) return CheckCheckpointName("");
  LOSSD_ASSIGN_OR_RETURN(
      const Checkpoint restored,
      invocation.client.RestoreCheckpoint(OptionalWord(invocation, 0), invocation.flags.force));
  return Print({restored});
}

Status RunDiscard(const Invocation& invocation) {
  return invocation.client.DeleteCheckpoint(invocation.words[0]);
}

}  // namespace lossd::cli
