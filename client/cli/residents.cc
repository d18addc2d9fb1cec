// The commands on resident tensors.

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/cli/words.h"
#include "common/macros.h"
#include "common/text.h"

namespace lossd::cli {
namespace {

// Each shard's with its rows, as in cpu:0[0:4096].
std::string DevicesOf(const Resident& resident) {
  if (resident.shards.empty()) return absl::StrJoin(resident.devices, ",");
  return absl::StrJoin(resident.shards, ",", [](std::string* out, const ResidentShard& shard) {
    absl::StrAppend(out, shard.device, "[", shard.start, ":", shard.stop, "]");
  });
}

void PrintResidents(const std::vector<Resident>& residents) {
  Table table = {{"NAME", "TYPE", "SIZE", "STATE", "DEVICES", "ORIGIN"}};
  for (const Resident& resident : residents) {
    table.push_back({resident.name, FormatType(resident.dtype, resident.shape),
                     FormatBytes(ByteCount(resident.dtype, resident.shape)),
                     resident.group.empty() ? "-" : FormatBytes(resident.state_bytes),
                     DevicesOf(resident), resident.origin});
  }
  PrintTable(table);
}

Status Print(Result<Resident> resident) {
  if (!resident.ok()) return std::move(resident).error();
  PrintResidents({*resident});
  return Ok{};
}

Result<ResidentName> NewName(const Invocation& invocation) {
  if (invocation.words[0].empty()) {
    return UsageError("the name is empty.", "give one: an unnamed tensor would end with lossctl.");
  }
  return ResidentName{invocation.words[0], invocation.flags.replace, invocation.flags.origin};
}

}  // namespace

Status RunList(const Invocation& invocation) {
  LOSSD_ASSIGN_OR_RETURN(const auto residents, invocation.client.List(OptionalWord(invocation, 0)));
  PrintResidents(residents);
  return Ok{};
}

Status RunPut(const Invocation& invocation) {
  LOSSD_ASSIGN_OR_RETURN(const ResidentName name, NewName(invocation));
  LOSSD_ASSIGN_OR_RETURN(const Tensor tensor, LoadTensor(invocation.words[1]));
  return Print(
      invocation.client.Put(name, tensor, invocation.flags.device, invocation.flags.sharded));
}

Status RunCreate(const Invocation& invocation) {
  const auto& [client, words, flags] = invocation;
  LOSSD_ASSIGN_OR_RETURN(const ResidentName name, NewName(invocation));
  LOSSD_ASSIGN_OR_RETURN(const Shape shape, ParseShape(words[1]));
  const std::optional<DType> dtype = ParseDType(flags.dtype);
  if (!dtype) {
    return UsageError("--dtype is " + Quote(flags.dtype) + ", which is not a type.",
                      "use a name such as float32, bfloat16 or int64.");
  }
  Initializer initializer = {.name = flags.init, .seed = flags.seed};
  for (size_t i = 2; i < words.size(); ++i) {
    const auto option = SplitAssignment(words[i]);
    if (!option)
      return UsageError(Quote(words[i]) + " is not an option.", "write it like std=0.02.");
    initializer.options[option->first] = ParseValue(option->second);
  }
  return Print(client.Create(name, *dtype, shape, initializer, flags.device, flags.sharded));
}

Status RunGet(const Invocation& invocation) {
  const std::string& name = invocation.words[0];
  const std::string path = OptionalWord(invocation, 1);
  if (path.empty()) return Print(invocation.client.Get({name}));
  LOSSD_RETURN_IF_ERROR(CheckOutputPath(path, 1));
  LOSSD_ASSIGN_OR_RETURN(const Tensor tensor, invocation.client.Read({name}));
  return SaveTensors(path, {{name, tensor}});
}

Status RunMove(const Invocation& invocation) {
  return Print(invocation.client.Move({invocation.words[0]}, invocation.words[1]));
}

Status RunReplicate(const Invocation& invocation) {
  return Print(invocation.client.Replicate({invocation.words[0]}, OptionalWord(invocation, 1)));
}

Status RunShard(const Invocation& invocation) {
  return Print(invocation.client.Shard({invocation.words[0]}, OptionalWord(invocation, 1)));
}

Status RunDelete(const Invocation& invocation) {
  return invocation.client.Delete({invocation.words[0]});
}

}  // namespace lossd::cli
