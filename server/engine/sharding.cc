#include "server/engine/sharding.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/text.h"

namespace lossd::server {
namespace {

Layout LayoutOf(const CheckedArgument& argument) { return argument.resident->values.layout(); }

Violation CannotTakeShards(const CheckedCall& call, const CheckedArgument& argument) {
  std::vector<std::string> shardable;
  for (const ArgumentSpec& spec : *call.bound.form) {
    if (spec.shardable) shardable.push_back(spec.name);
  }
  const std::string layout = LayoutOf(argument).Describe();
  return {.reason = reason::kDeviceMismatch,
          .arguments = {argument.name},
          .message =
              absl::StrCat(Quote(argument.name), " is ", layout, ", but this op cannot take shards",
                           shardable.empty() ? "" : " except of " + JoinQuoted(shardable), "."),
          .expected = "one device",
          .actual = layout,
          .fix = "move " + Quote(argument.name) + " to one device."};
}

Violation CutDifferently(const CheckedArgument& first, const CheckedArgument& other) {
  const std::string expected = LayoutOf(first).Describe();
  const std::string actual = LayoutOf(other).Describe();
  return {.reason = reason::kDeviceMismatch,
          .arguments = {other.name, first.name},
          .message = absl::StrCat(Quote(other.name), " is ", actual, ", but ", Quote(first.name),
                                  " is ", expected, "."),
          .expected = expected,
          .actual = actual,
          .fix = "shard both over one pool, or move both to one device."};
}

}  // namespace

const CheckedArgument* FindCut(const CheckedCall& call) {
  for (const Operand& operand : call.bound.operands) {
    if (!operand.shards.empty()) return FindNamed(call.arguments, operand.name);
  }
  return nullptr;
}

Status CheckShards(const CheckedCall& call) {
  const CheckedArgument* const cut = FindCut(call);
  const auto is_shardable = [&](const CheckedArgument& argument) {
    const ArgumentSpec* const spec = FindNamed(*call.bound.form, argument.name);
    return spec != nullptr && spec->shardable;
  };
  for (const CheckedArgument& argument : call.arguments) {
    if (argument.IsCut() && !is_shardable(argument)) return CannotTakeShards(call, argument);
  }
  for (const CheckedArgument& argument : call.arguments) {
    if (cut == nullptr || argument.resident == nullptr || !is_shardable(argument)) continue;
    // A whole bias is small enough to go to the shards at each call. A matrix goes only on request.
    const bool may_travel =
        !argument.IsCut() && (argument.shape.size() == 1 ||
                              (call.on_mismatch == OnMismatch::kCopy && !argument.IsTrained()));
    if (!may_travel && LayoutOf(argument) != LayoutOf(*cut)) return CutDifferently(*cut, argument);
  }
  return Ok{};
}

}  // namespace lossd::server
