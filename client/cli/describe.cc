// The commands that show what a server has.

#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/cli/words.h"
#include "common/macros.h"
#include "common/text.h"

namespace lossd::cli {
namespace {

constexpr char kLegend[] = "? marks an optional argument, and * one that has a gradient.";

std::string FormatForm(const OpInfo& op, const std::vector<ArgumentInfo>& form) {
  const auto format = [](std::string* out, const ArgumentInfo& argument) {
    absl::StrAppend(out, argument.name, argument.optional ? "?" : "",
                    argument.differentiable ? "*" : "", ": ", argument.kind, "[",
                    argument.dimensions, "]");
  };
  return absl::StrCat(op.name, "(", absl::StrJoin(form, ", ", format), ")");
}

Table OptionTable(const OpInfo& op, const std::string& name_quote) {
  Table table = {{"Option", "Default", "Accepts", "Meaning"}};
  for (const OptionInfo& option : op.options) {
    table.push_back({absl::StrCat(name_quote, option.name, name_quote),
                     FormatValue(option.default_value), option.accepts, option.summary});
  }
  return table;
}

void PrintText(const OpInfo& op) {
  std::cout << op.summary << "\n\n";
  for (const auto& form : op.forms) std::cout << "  " << FormatForm(op, form) << '\n';
  std::cout << '\n' << kLegend << "\nReturns " << op.returns << '\n';
  if (op.options.empty()) return;
  std::cout << '\n';
  PrintTable(OptionTable(op, ""), "  ");
}

void PrintMarkdown(const OpInfo& op) {
  std::cout << "\n## " << op.name << "\n\n" << op.summary << "\n\n```\n";
  for (const auto& form : op.forms) std::cout << FormatForm(op, form) << '\n';
  std::cout << "```\n\nReturns " << op.returns << '\n';
  if (op.options.empty()) return;
  Table table = OptionTable(op, "`");
  table.insert(table.begin() + 1, std::vector<std::string>(table[0].size(), "---"));
  std::cout << '\n';
  for (const auto& row : table) std::cout << "| " << absl::StrJoin(row, " | ") << " |\n";
}

}  // namespace

Status RunStatus(const Invocation& invocation) {
  LOSSD_ASSIGN_OR_RETURN(const ServerInfo info, invocation.client.Describe());
  std::cout << "lossd " << info.version << ", numerics version " << info.numerics_version << "\n\n";
  Table devices = {{"DEVICE", "HEALTH", "CALLS", "RESIDENT", "USED", "LIMIT", "KIND"}};
  for (const DeviceInfo& device : info.devices) {
    devices.push_back({device.name, device.healthy ? "ok" : "failed",
                       absl::StrCat(device.active_calls), FormatBytes(device.memory_resident_bytes),
                       FormatBytes(device.memory_used_bytes),
                       FormatBytes(device.memory_limit_bytes), device.description});
  }
  for (const std::string& name : info.missing_devices)
    devices.push_back({name, "missing", "-", "-", "-", "-", "-"});
  PrintTable(devices);
  std::cout << '\n';
  Table pools = {{"POOL", "DEVICES"}};
  for (const PoolInfo& pool : info.pools) {
    pools.push_back({pool.name, absl::StrJoin(pool.devices, ",")});
  }
  PrintTable(pools);
  return Ok{};
}

Status RunOps(const Invocation& invocation) {
  LOSSD_ASSIGN_OR_RETURN(ServerInfo info, invocation.client.Describe());
  Table summaries;
  std::vector<std::string> names;
  for (const OpInfo& op : info.ops) {
    summaries.push_back({op.name, op.summary});
    names.push_back(op.name);
  }
  const bool one = !invocation.words.empty();
  if (one) {
    const std::string& name = invocation.words[0];
    std::erase_if(info.ops, [&](const OpInfo& op) { return op.name != name; });
    if (info.ops.empty()) {
      return UsageError("there is no op " + Quote(name) + ".", SuggestName(name, names));
    }
  }
  if (invocation.flags.markdown) {
    for (const OpInfo& op : info.ops) PrintMarkdown(op);
  } else if (one) {
    PrintText(info.ops[0]);
  } else {
    PrintTable(summaries);
  }
  return Ok{};
}

}  // namespace lossd::cli
