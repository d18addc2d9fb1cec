#include "server/engine/edits.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/framework/op.h"

namespace lossd::server {
namespace {

Status CheckCast(const FoundPart& source, DType to) {
  const auto is_castable = [](DType dtype) {
    return dtype == DType::kFloat32 || dtype == DType::kBfloat16 || dtype == DType::kFloat16;
  };
  if (to == source.dtype || (is_castable(source.dtype) && is_castable(to))) return Ok{};
  return Violation{.reason = reason::kDTypeMismatch,
                   .arguments = {"dtype"},
                   .message = absl::StrCat(Quote(source.owner->info.name), " is ",
                                           std::string(DTypeName(source.dtype)),
                                           ", and the server cannot cast it to that 'dtype'."),
                   .fix = "cast among float32, bfloat16 and float16."};
}

// New memory in `layout`, which must have only devices of the source's own.
Result<TensorMemory> Converted(const Engine& engine, const FoundPart& source, const Layout& layout,
                               DType dtype, std::vector<Fill>& fills) {
  LOSSD_RETURN_IF_ERROR(CheckCast(source, dtype));
  const ActingFor acting(engine.NewClaimant());
  LOSSD_ASSIGN_OR_RETURN(
      TensorMemory memory,
      AllocatePart(layout, dtype, source.shape, source.owner->info, MemoryPart::kWeights, "name"));
  const int64_t width = RowsOf(source.shape).width;
  for (const BufferPtr& to : memory.buffers) {
    if (to->size() == 0) continue;
    const auto convert = [=, from = source.memory.On(to->device),
                          from_type = source.dtype](Stream& stream) {
      if (from_type == dtype) return to->device->Copy({from}, *to, 0);
      stream.Launch(kernels::CopyRows{.in = {from->address(), from_type},
                                      .in_stride = width,
                                      .rows = to->size() / ElementSize(dtype) / width,
                                      .width = width,
                                      .out = {to->address(), dtype},
                                      .out_stride = width},
                    {});
      return stream.Finish();
    };
    fills.push_back({to->device, convert});
  }
  return memory;
}

Result<Task<Resident>> PrepareCopy(const Engine& engine, const Part& part,
                                   std::optional<DType> dtype, const Naming& naming) {
  LOSSD_RETURN_IF_ERROR(engine.store().CheckNaming(naming));
  LOSSD_ASSIGN_OR_RETURN(const FoundPart source, FindPart(engine, part));
  const Layout layout = TensorMemory{source.memory.Pieces(), source.memory.is_sharded}.layout();
  NewTensor copy = {naming, dtype.value_or(source.dtype), source.shape};
  Task<Resident> task;
  LOSSD_ASSIGN_OR_RETURN(copy.values, Converted(engine, source, layout, copy.dtype, task.fills));
  task.commit = [=] { return Commit(engine, copy); };
  return task;
}

Result<Task<Resident>> PrepareCast(const Engine& engine, const ResidentRef& ref, DType dtype) {
  LOSSD_ASSIGN_OR_RETURN(const FoundPart source, FindPart(engine, {ref}));
  const Resident& info = source.owner->info;
  Task<Resident> task = {.commit = [info] { return info; }};
  if (info.dtype == dtype) return task;
  LOSSD_RETURN_IF_ERROR(CheckWritable(info, "cast"));
  LOSSD_ASSIGN_OR_RETURN(const TensorMemory values,
                         Converted(engine, source, source.memory.layout(), dtype, task.fills));
  const auto change = [=](StoredTensor& tensor) -> Status {
    tensor.values = values;
    tensor.info.dtype = dtype;
    if (dtype == DType::kFloat32) tensor.optimizer.tensors.erase(kMaster);
    tensor.CountVersion();
    return Ok{};
  };
  task.commit = [=]() -> Result<Resident> {
    LOSSD_ASSIGN_OR_RETURN(const StoredPtr stored, engine.store().Change(info.ref(), change));
    return stored->info;
  };
  return task;
}

Status CheckNewRows(const FoundPart& target, const std::vector<RowRange>& rows,
                    const FoundPart& source) {
  if (rows.empty()) return BadOption("rows", "empty", "at least one range", "name the rows.");
  Shape shape = target.shape;
  int64_t count = 0;
  for (const RowRange& range : rows) {
    LOSSD_RETURN_IF_ERROR(target.CheckRows(range));
    count = std::min(count + range.count, kTooLarge);
  }
  shape[0] = count;
  if (source.owner == target.owner)
    return BadOption("source", "the target", "another resident", "copy it first.");
  if (source.dtype == target.dtype && source.shape == shape) return Ok{};
  const std::string expected = FormatType(target.dtype, shape);
  const std::string actual = FormatType(source.dtype, source.shape);
  return Violation{
      .reason = source.shape != shape ? reason::kShapeMismatch : reason::kDTypeMismatch,
      .arguments = {"source"},
      .message = absl::StrCat("'source' is ", actual, ", but those rows are ", expected, "."),
      .expected = expected,
      .actual = actual,
      .fix = "give values of that type and shape."};
}

// Writes what falls into one buffer of the target, which starts at byte `start` of it.
Status WriteInto(const Buffer& buffer, int64_t start, const std::vector<RowRange>& rows,
                 int64_t row_bytes, const TensorMemory& source) {
  int64_t taken = 0;
  for (const RowRange& range : rows) {
    const int64_t offset = range.first * row_bytes - start;
    const int64_t begin = std::max<int64_t>(offset, 0);
    const int64_t end = std::min(offset + range.count * row_bytes, buffer.size());
    if (begin < end)
      LOSSD_RETURN_IF_ERROR(source.CopyTo(buffer, begin, taken + begin - offset, end - begin));
    taken += range.count * row_bytes;
  }
  return Ok{};
}

Result<Task<Resident>> PrepareWrite(const Engine& engine, const Part& part,
                                    const std::vector<RowRange>& rows, const ResidentRef& from) {
  LOSSD_ASSIGN_OR_RETURN(const FoundPart target, FindPart(engine, part));
  LOSSD_RETURN_IF_ERROR(CheckChangeable(target.owner->info, "overwritten"));
  LOSSD_ASSIGN_OR_RETURN(const FoundPart source, FindPart(engine, {from}));
  LOSSD_RETURN_IF_ERROR(CheckNewRows(target, rows, source));
  // Now, so that it counts even if a device fails halfway.
  const auto count = [&](StoredTensor& tensor) -> Status {
    if (part.state.empty()) tensor.CountVersion();
    return Ok{};
  };
  LOSSD_ASSIGN_OR_RETURN(const StoredPtr changed,
                         engine.store().Change(target.owner->info.ref(), count));
  Task<Resident> task = {.commit = [info = changed->info] { return info; }, .is_in_place = true};
  int64_t start = 0;
  for (const BufferPtr& buffer : target.memory.buffers) {
    const auto write = [=, row_bytes = target.RowBytes(), values = source.memory](Stream&) {
      return WriteInto(*buffer, start, rows, row_bytes, values);
    };
    task.fills.push_back({buffer->device, write});
    start += buffer->size();
  }
  return task;
}

}  // namespace

void Copy(const Engine& engine, const Part& source, std::optional<DType> dtype,
          const Naming& naming, const Cancellation& cancellation, ResidentDone done) {
  StartHolding<Resident>(
      engine, Holding::kStill, {source.resident.name},
      [=] { return PrepareCopy(engine, source, dtype, naming); }, cancellation, std::move(done));
}

void Cast(const Engine& engine, const ResidentRef& ref, DType dtype,
          const Cancellation& cancellation, ResidentDone done) {
  StartHolding<Resident>(
      engine, Holding::kAlone, {ref.name}, [=] { return PrepareCast(engine, ref, dtype); },
      cancellation, std::move(done));
}

void WriteRows(const Engine& engine, const Part& target, const std::vector<RowRange>& rows,
               const ResidentRef& source, const Cancellation& cancellation, ResidentDone done) {
  StartHolding<Resident>(
      engine, Holding::kAlone, {target.resident.name, source.name},
      [=] { return PrepareWrite(engine, target, rows, source); }, cancellation, std::move(done));
}

}  // namespace lossd::server
