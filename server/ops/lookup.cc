#include "server/ops/lookup.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "common/text.h"

namespace lossd::server {

Violation ExplainIndex(const BadElement& bad, const std::string& table, int64_t rows) {
  const int64_t index = bad.integer_at(bad.index);
  const std::string expected = absl::StrCat("in [0, ", rows, ")");
  const std::string enlarge = "give " + Quote(table) + " more rows.";
  std::string fix = "correct the index, or " + enlarge;
  if (index == rows) fix = "if the indices count from 1, subtract 1; else " + enlarge;
  if (index < 0) fix = "pad with the index of a real row, and pass that as padding_idx.";
  return {.reason = reason::kIndexOutOfRange,
          .message = absl::StrCat(bad.where, " is ", bad.value, ", but ", Quote(table), " has ",
                                  rows, " rows, so an index must be ", expected, "."),
          .expected = expected,
          .fix = fix};
}

std::vector<OptionSpec> WithLookupOptions(std::vector<OptionSpec> options) {
  options.insert(
      options.end(),
      {Integer(
           "padding_idx", {},
           "A row that gets no gradient, and that bags leave out. Negative counts from the end."),
       Flag("scale_grad_by_freq", "Divides each row's gradient by how often it was looked up."),
       Flag("sparse", "Changes no value: the gradient is dense on the wire."),
       Refused("max_norm", "renormalise the table yourself, since a look-up never writes."),
       Number("norm_type", 2, -HUGE_VAL, HUGE_VAL, "Unused without `max_norm`.")});
  return options;
}

void CheckLookup(const BoundCall& call, Violations& violations) {
  CheckPaddingRow(call.options, call["weight"].shape[0], violations);
}

int64_t PaddingRow(const BoundOptions& options, int64_t rows) {
  return options.Has("padding_idx") ? (options.Integer("padding_idx") + rows) % rows : -1;
}

void CheckPaddingRow(const BoundOptions& options, int64_t rows, Violations& violations) {
  if (!options.Has("padding_idx")) return;
  const int64_t padding = options.Integer("padding_idx");
  if (padding >= -rows && padding < rows) return;
  violations.push_back(BadOption("padding_idx", absl::StrCat(padding),
                                 absl::StrCat("in [", -rows, ", ", rows, ")"),
                                 "name a row of 'weight', or leave it out."));
}

kernels::Lookup EmitLookup(const BoundCall& call, Program& program) {
  const int64_t rows = call["weight"].shape[0];
  const int64_t count = call["input"].count();
  const int64_t* const indices = program.WidenIndices(
      "input", {.highest = rows - 1},
      [=](const BadElement& bad) { return ExplainIndex(bad, "weight", rows); });
  if (rows == 0) program.AwaitChecks();
  return {program.Floats("weight"), call["weight"].shape[1], indices, count,
          PaddingRow(call.options, rows)};
}

const int64_t* EmitSort(Program& program, const kernels::Lookup& lookup, int64_t table_rows) {
  const kernels::SortByRow sort = {
      .rows = lookup.rows,
      .count = lookup.count,
      .row_count = table_rows,
      .order = program.Workspace<int64_t>(lookup.count),
      .spare = program.Workspace<int64_t>(lookup.count),
  };
  program.Launch(sort);
  return sort.order;
}

Violation ExplainNegativeLength(const BadElement& bad) {
  return {.reason = reason::kInvalidValue,
          .message = bad.where + " is " + bad.value + ", but a length cannot be negative.",
          .expected = "at least 0",
          .fix = "give an empty or missing row the length 0."};
}

}  // namespace lossd::server
