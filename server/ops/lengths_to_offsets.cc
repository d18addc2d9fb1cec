#include "server/ops/lookup.h"
#include "server/ops/registry.h"

namespace lossd::server {
namespace {

Violation ExplainLength(const BadElement& bad) {
  if (bad.integer_at(bad.index) < 0) return ExplainNegativeLength(bad);
  return {.reason = reason::kInvalidValue,
          .message = bad.where + " is " + bad.value + ", which takes the offsets out of int64.",
          .expected = "a sum below 2^63 - 1",
          .fix = "check that 'lengths' holds the sizes of rows."};
}

void Emit(const BoundCall& call, Program& program) {
  const int64_t count = call["lengths"].count();
  program.Launch(kernels::Scan{
      .lengths = program.Indices("lengths"),
      .count = count,
      .limit = INT64_MAX - 1,  // A uint64 that is too large reads as INT64_MAX.
      .out = static_cast<int64_t*>(program.Output(DType::kInt64, {count + 1}).data),
      .first_bad = program.NewCheck("lengths", ExplainLength),
  });
}

}  // namespace

Op LengthsToOffsetsOp() {
  return {
      .name = "lengths_to_offsets",
      .summary = "The running sums of `lengths`, from 0, on the device where `lengths` is.",
      .forms = {{Index("lengths", "B")}, {Index("lengths", "B,1")}},
      .returns = "int64 [B+1], as `embedding_bag` takes it with `include_last_offset`.",
      .emit = Emit,
  };
}

}  // namespace lossd::server
