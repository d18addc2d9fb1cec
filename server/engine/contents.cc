#include "server/engine/contents.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/engine/admission.h"
#include "server/engine/tensor_checks.h"
#include "server/framework/op.h"
#include "server/runtime/phase.h"

namespace lossd::server {
namespace {

// The type and shape that new values of `part` must have.
Result<Operand> Expected(const Engine& engine, const Part& part, const Resident& resident) {
  LOSSD_RETURN_IF_ERROR(CheckChangeable(resident, "overwritten"));
  if (part.state.empty()) return Operand{Quote(resident.name), resident.dtype, resident.shape};
  LOSSD_ASSIGN_OR_RETURN(const GroupState group, engine.trainer().StateOf(resident));
  LOSSD_ASSIGN_OR_RETURN(Shape shape, group.optimizer->StateShape(resident, part.state));
  return Operand{absl::StrCat(Quote(part.state), " of ", Quote(resident.name)), DType::kFloat32,
                 std::move(shape)};
}

Result<bool> HaveEqualBytes(const TensorMemory& a, const TensorMemory& b) {
  int64_t offset = 0;
  bool equal = true;
  LOSSD_RETURN_IF_ERROR(a.Read([&](ByteSpan piece) -> Status {
    if (!equal) return Ok{};
    LOSSD_ASSIGN_OR_RETURN(const SharedBytes other, b.Download(offset, std::ssize(piece)));
    equal = std::ranges::equal(piece, other.bytes);
    offset += std::ssize(piece);
    return Ok{};
  }));
  return equal;
}

Result<TensorMemory> InLayout(TensorMemory values, const Layout& layout, const Operand& type) {
  if (values.layout() == layout) return values;
  LOSSD_ASSIGN_OR_RETURN(TensorMemory moved,
                         TensorMemory::AllocateToStay(layout, type.dtype, type.shape));
  int64_t offset = 0;
  for (const BufferPtr& buffer : moved.buffers)
    LOSSD_RETURN_IF_ERROR(values.CopyTo(*buffer, std::exchange(offset, offset + buffer->size())));
  return moved;
}

Result<Resident> Replace(const Engine& engine, const Part& part, DType dtype, TensorMemory values) {
  LOSSD_ASSIGN_OR_RETURN(const StoredPtr before, engine.store().Find(part.resident));
  // It may have moved, or changed its type or group, while the values were on their way.
  LOSSD_ASSIGN_OR_RETURN(const Operand expected, Expected(engine, part, before->info));
  if (expected.dtype != dtype || ByteCount(expected.dtype, expected.shape) != values.size()) {
    return Violation{.reason = reason::kStaleVersion,
                     .arguments = {"name"},
                     .message = Quote(before->info.name) + " has changed during the upload.",
                     .fix = "write it again."};
  }
  LOSSD_ASSIGN_OR_RETURN(values, InLayout(std::move(values), before->values.layout(), expected));
  if (part.state.empty()) {
    // Every rank loads the same weights, and a late one must not make the others' passes stale.
    LOSSD_ASSIGN_OR_RETURN(const bool equal, HaveEqualBytes(values, before->values));
    if (equal) return before->info;
  }
  const auto replace = [&](StoredTensor& tensor) -> Status {
    if (part.state.empty()) {
      tensor.values = values;
      tensor.CountVersion();
    } else {
      tensor.optimizer.tensors[part.state] = {expected.shape, values};
    }
    return Ok{};
  };
  LOSSD_ASSIGN_OR_RETURN(const StoredPtr after, engine.store().Change(before->info.ref(), replace));
  return after->info;
}

}  // namespace

Status FoundPart::CheckRows(RowRange rows) const {
  const int64_t count = shape.empty() ? 0 : shape[0];
  if (!shape.empty() && rows.first >= 0 && rows.count >= 0 && rows.count <= count - rows.first)
    return Ok{};
  return Violation{.reason = reason::kIndexOutOfRange,
                   .arguments = {"rows"},
                   .message = absl::StrCat("'rows' is no range of the ", count, " rows of ",
                                           Quote(owner->info.name), "."),
                   .fix = "give a start and a stop, in that order, from 0 to the number of rows."};
}

Result<FoundPart> FindPart(const Engine& engine, const Part& part) {
  LOSSD_ASSIGN_OR_RETURN(const StoredPtr stored, engine.store().Find(part.resident));
  const Resident& info = stored->info;
  if (part.state.empty()) return FoundPart{stored, info.dtype, info.shape, stored->values};
  const auto found = stored->optimizer.tensors.find(part.state);
  if (found != stored->optimizer.tensors.end())
    return FoundPart{stored, DType::kFloat32, found->second.shape, found->second.memory};
  return Violation{
      .reason = reason::kTensorNotFound,
      .arguments = {"state"},
      .message = absl::StrCat(Quote(info.name), " has no optimizer state ", Quote(part.state), "."),
      .fix = "ask GetTensor which it has; its first step makes them."};
}

Status CheckChangeable(const Resident& resident, const std::string& deed) {
  LOSSD_RETURN_IF_ERROR(CheckWritable(resident, deed));
  if (resident.devices.size() == 1 || !resident.shards.empty()) return Ok{};
  return Violation{
      .reason = reason::kDeviceMismatch,
      .arguments = {"name"},
      .message = absl::StrCat(Quote(resident.name), " is replicated, so cannot be ", deed, "."),
      .fix = "move it to one device, write it, and replicate it again."};
}

Result<TensorMemory> PrepareOverwrite(const Engine& engine, const Part& part,
                                      const InlineTensor& tensor) {
  LOSSD_RETURN_IF_ERROR(CheckInline("tensor", tensor));
  LOSSD_ASSIGN_OR_RETURN(const StoredPtr stored, engine.store().Find(part.resident));
  LOSSD_ASSIGN_OR_RETURN(const Operand expected, Expected(engine, part, stored->info));
  if (tensor.dtype != expected.dtype || tensor.shape != expected.shape) {
    const std::string wanted = FormatType(expected.dtype, expected.shape);
    const std::string actual = FormatType(tensor.dtype, tensor.shape);
    return Violation{
        .reason = tensor.shape != expected.shape ? reason::kShapeMismatch : reason::kDTypeMismatch,
        .arguments = {"tensor"},
        .message = absl::StrCat("the new values are ", actual, ", but ", expected.name, " is ",
                                wanted, "."),
        .expected = wanted,
        .actual = actual,
        .fix = "give values of that type and shape."};
  }
  const ActingFor acting(engine.NewClaimant());
  LOSSD_ASSIGN_OR_RETURN(
      TensorMemory memory,
      AllocatePart(stored->values.layout(), tensor.dtype, tensor.shape, stored->info,
                   part.state.empty() ? MemoryPart::kWeights : MemoryPart::kState, "tensor"));
  LOSSD_RETURN_IF_ERROR(memory.Upload(tensor.bytes, 0));
  return memory;
}

void Overwrite(const Engine& engine, Part part, DType dtype, TensorMemory values,
               const Cancellation& cancellation, ResidentDone done) {
  const std::vector<std::string> names = {part.resident.name};
  Result<std::shared_ptr<void>> load =
      JoinQueue(*values.buffers[0]->device, engine.max_queued_calls);
  if (!load.ok()) return done(std::move(load).error());
  auto start = [engine, dtype, cancellation, load = *std::move(load), part = std::move(part),
                values = std::move(values),
                done = std::move(done)](Result<Access::Grant> grant) mutable {
    if (!grant.ok()) return done(std::move(grant).error());
    Device* const device = values.buffers[0]->device;
    auto take_turn = [engine, dtype, load = std::move(load), part = std::move(part),
                      values = std::move(values), grant = *std::move(grant),
                      done = std::move(done)](const DeviceTurn& turn) mutable {
      Result<Resident> result =
          turn.ok() ? Replace(engine, part, dtype, std::move(values)) : turn.error();
      grant.reset();
      load.reset();
      done(std::move(result));
    };
    RunOnDevice(*device, cancellation, std::move(take_turn));
  };
  engine.store().access().Acquire(Access::Mode::kChange, names, cancellation, std::move(start));
}

}  // namespace lossd::server
