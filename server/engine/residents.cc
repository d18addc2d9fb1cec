#include "server/engine/residents.h"

#include <algorithm>
#include <utility>

#include "common/macros.h"
#include "common/text.h"
#include "server/engine/placement.h"
#include "server/engine/tensor_checks.h"
#include "server/ops/initializers.h"

namespace lossd::server {
namespace {

Result<NewTensor> Admit(const Engine& engine, NewTensor tensor, const Placement& placement,
                        const std::string& blamed) {
  LOSSD_RETURN_IF_ERROR(engine.store().CheckNaming(tensor.naming));
  LOSSD_ASSIGN_OR_RETURN(const Layout layout,
                         LayOutTensor(engine.pools, placement, tensor.dtype, tensor.shape));
  const ActingFor acting(engine.NewClaimant());
  const Resident described = {.name = tensor.naming.name, .origin = tensor.naming.origin};
  LOSSD_ASSIGN_OR_RETURN(tensor.values, AllocatePart(layout, tensor.dtype, tensor.shape, described,
                                                     MemoryPart::kWeights, blamed));
  return tensor;
}

Result<Task<Resident>> PrepareCreate(const Engine& engine, const CreateRequest& request,
                                     const Cancellation& cancellation) {
  LOSSD_RETURN_IF_ERROR(CheckLayout("shape", request.dtype, request.shape));
  LOSSD_ASSIGN_OR_RETURN(FillKernels fill,
                         BindInitializer(request.initializer, request.dtype, request.shape));
  LOSSD_ASSIGN_OR_RETURN(
      NewTensor tensor,
      Admit(engine, {request.naming, request.dtype, request.shape}, request.placement, "shape"));
  Task<Resident> task = {.commit = [=] { return Commit(engine, tensor); }};
  for (const RowRange& rows : tensor.values.layout().Ranges(RowsOf(request.shape).count)) {
    const BufferPtr& buffer = tensor.values.buffers[task.fills.size()];
    task.fills.push_back({buffer->device, [=](Stream& stream) {
                            for (const Kernel& kernel : fill(buffer->address(), rows))
                              stream.LaunchCancellable(kernel, {}, cancellation);
                            return stream.Finish();
                          }});
  }
  return task;
}

Violation InTraining(const Resident& resident) {
  return {.reason = reason::kDeviceMismatch,
          .arguments = {"name"},
          .message = Quote(resident.name) + " is in training, so cannot be replicated.",
          .fix = "take it out of its group first, or replicate a copy."};
}

// With the replicas that it has already.
Layout WithReplicasOf(const TensorMemory& values, const std::vector<Device*>& devices) {
  Layout layout = values.layout().IsCut() ? Layout() : Layout{values.layout().devices};
  for (Device* device : devices) {
    if (std::ranges::count(layout.devices, device) == 0) layout.devices.push_back(device);
  }
  return layout;
}

// The resident must be held still.
Result<Task<Resident>> PrepareCopies(const Engine& engine, const StoredPtr& source,
                                     const Layout& layout) {
  const Resident& info = source->info;
  const ActingFor acting(engine.NewClaimant());
  Task<Resident> task;
  LOSSD_ASSIGN_OR_RETURN(const TensorMemory values,
                         Rearrange(source->values, layout, info.dtype, info.shape, info,
                                   MemoryPart::kWeights, task.fills));
  OptimizerState state = source->optimizer;
  for (auto& [name, tensor] : state.tensors) {
    LOSSD_ASSIGN_OR_RETURN(tensor.memory,
                           Rearrange(tensor.memory, layout, DType::kFloat32, tensor.shape, info,
                                     MemoryPart::kState, task.fills));
  }
  const auto change = [=](StoredTensor& tensor) -> Status {
    // Replicas that another request has made meanwhile stay.
    const TensorMemory before = std::exchange(tensor.values, values);
    for (const BufferPtr& replica : before.buffers) {
      if (layout.IsReplicated() && !before.is_sharded && values.On(replica->device) == nullptr)
        tensor.values.buffers.push_back(replica);
    }
    tensor.optimizer = state;
    return Ok{};
  };
  task.commit = [=]() -> Result<Resident> {
    // By incarnation, in case another tensor took the name during the copy.
    LOSSD_ASSIGN_OR_RETURN(const StoredPtr stored,
                           engine.store().Change(source->info.ref(), change));
    return stored->info;
  };
  return task;
}

Result<Task<Resident>> PrepareMove(const Engine& engine, const ResidentRef& ref,
                                   const Placement& to) {
  if (to.device.empty() && !to.sharded) {
    return Violation{.reason = reason::kMissingArgument,
                     .arguments = {"device"},
                     .message = "'device' is missing.",
                     .fix = "name the device to move the tensor to."};
  }
  LOSSD_ASSIGN_OR_RETURN(const StoredPtr source, engine.store().Find(ref));
  LOSSD_ASSIGN_OR_RETURN(const Layout layout,
                         LayOutTensor(engine.pools, to, source->info.dtype, source->info.shape));
  return PrepareCopies(engine, source, layout);
}

Result<Task<Resident>> PrepareReplicate(const Engine& engine, const ResidentRef& ref,
                                        const std::string& name) {
  LOSSD_ASSIGN_OR_RETURN(const Pool* const pool,
                         engine.pools.FindPool(name.empty() ? "default" : name));
  const std::vector<Device*> devices = pool->HealthyDevices();
  if (devices.empty()) return pool->devices.front()->Health().error();
  LOSSD_ASSIGN_OR_RETURN(const StoredPtr source, engine.store().Find(ref));
  if (!source->info.group.empty()) return InTraining(source->info);
  return PrepareCopies(engine, source, WithReplicasOf(source->values, devices));
}

}  // namespace

Result<TensorMemory> AllocatePart(const Layout& layout, DType dtype, const Shape& shape,
                                  const Resident& resident, MemoryPart part,
                                  const std::string& blamed) {
  Result<TensorMemory> memory = TensorMemory::AllocateToStay(layout, dtype, shape);
  if (memory.ok()) return memory;
  const std::string who = DescribeResident(resident.name, resident.origin);
  return ForPart(Blaming(std::move(memory).error(), blamed), part,
                 layout.IsCut() ? who + ", " + layout.Describe() : who);
}

Result<TensorMemory> Rearrange(const TensorMemory& from, const Layout& to, DType dtype,
                               const Shape& shape, const Resident& resident, MemoryPart part,
                               std::vector<Fill>& fills) {
  const Rows rows = RowsOf(shape);
  const std::vector<RowRange> held = from.layout().Ranges(rows.count);
  TensorMemory memory = {.is_sharded = to.is_sharded};
  for (const RowRange& range : to.Ranges(rows.count)) {
    Device* const device = to.devices[memory.buffers.size()];
    const auto there = std::ranges::find(from.buffers, device, &Buffer::device);
    if (there != from.buffers.end() && held[there - from.buffers.begin()] == range) {
      memory.buffers.push_back(*there);
      continue;
    }
    LOSSD_ASSIGN_OR_RETURN(
        const TensorMemory fresh,
        AllocatePart({{device}}, dtype, {range.count, rows.width}, resident, part, "name"));
    const BufferPtr buffer = memory.buffers.emplace_back(fresh.buffers[0]);
    const int64_t offset = ByteCount(dtype, {{range.first, rows.width}});
    fills.push_back({device, [=](Stream&) { return from.CopyTo(*buffer, offset); }});
  }
  return memory;
}

Result<NewTensor> PreparePut(const Engine& engine, const Naming& naming, const Placement& placement,
                             const InlineTensor& tensor) {
  LOSSD_RETURN_IF_ERROR(CheckInline("tensor", tensor));
  LOSSD_ASSIGN_OR_RETURN(NewTensor admitted,
                         Admit(engine, {naming, tensor.dtype, tensor.shape}, placement, "tensor"));
  LOSSD_RETURN_IF_ERROR(admitted.values.Upload(tensor.bytes, 0));
  return admitted;
}

Result<Resident> Commit(const Engine& engine, NewTensor tensor) {
  LOSSD_ASSIGN_OR_RETURN(const std::vector<StoredPtr> stored,
                         engine.store().Insert({std::move(tensor)}));
  return stored.front()->info;
}

void Create(const Engine& engine, const CreateRequest& request, const Cancellation& cancellation,
            ResidentDone done) {
  StartTask(engine, PrepareCreate(engine, request, cancellation), cancellation, std::move(done));
}

void Move(const Engine& engine, const ResidentRef& ref, const Placement& to,
          const Cancellation& cancellation, ResidentDone done) {
  StartHolding<Resident>(
      engine, Holding::kStill, {ref.name}, [=] { return PrepareMove(engine, ref, to); },
      cancellation, std::move(done));
}

void Replicate(const Engine& engine, const ResidentRef& ref, const std::string& pool,
               const Cancellation& cancellation, ResidentDone done) {
  StartHolding<Resident>(
      engine, Holding::kStill, {ref.name}, [=] { return PrepareReplicate(engine, ref, pool); },
      cancellation, std::move(done));
}

}  // namespace lossd::server
