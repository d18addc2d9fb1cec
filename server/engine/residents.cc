#include "server/engine/residents.h"

#include <algorithm>
#include <set>
#include <utility>

#include "common/macros.h"
#include "common/text.h"
#include "server/engine/admission.h"
#include "server/engine/placement.h"
#include "server/engine/tensor_checks.h"
#include "server/ops/initializers.h"
#include "server/runtime/phase.h"

namespace lossd::server {
namespace {

// Work that has been checked and admitted.
struct Task {
  struct Fill {
    Device* device;
    std::function<Status(Stream&)> write;  // Only to new buffers.
    std::shared_ptr<void> load;            // Counts it on its device.
    Status status = Ok{};
  };

  std::vector<Fill> fills;
  std::function<Result<Resident>()> commit;  // Changes the store.
};

Result<Resident> Conclude(const Task& task, const Cancellation& cancellation) {
  for (const Task::Fill& fill : task.fills) LOSSD_RETURN_IF_ERROR(fill.status);
  LOSSD_RETURN_IF_ERROR(cancellation.Check());
  return task.commit();
}

void Start(const Engine& engine, Result<Task> prepared, const Cancellation& cancellation,
           ResidentDone done) {
  if (!prepared.ok()) return done(std::move(prepared).error());
  auto task = std::make_unique<Task>(*std::move(prepared));
  Phase phase;
  std::set<Device*> counted;
  for (Task::Fill& fill : task->fills) {
    if (counted.insert(fill.device).second) {
      Result<std::shared_ptr<void>> load = JoinQueue(*fill.device, engine.max_queued_calls);
      if (!load.ok()) return done(std::move(load).error());
      fill.load = *std::move(load);
    }
    phase.Add(*fill.device, [&fill](const DeviceTurn& turn) {
      fill.status = turn.ok() ? fill.write(*turn) : turn.error();
      return TaskState::kDone;
    });
  }
  std::move(phase).Run(cancellation,
                       [task = std::move(task), cancellation, done = std::move(done)]() mutable {
                         Result<Resident> result = Conclude(*task, cancellation);
                         task.reset();  // Frees what it held before the client hears back.
                         done(std::move(result));
                       });
}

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

Result<Task> PrepareCreate(const Engine& engine, const CreateRequest& request,
                           const Cancellation& cancellation) {
  LOSSD_RETURN_IF_ERROR(CheckLayout("shape", request.dtype, request.shape));
  LOSSD_ASSIGN_OR_RETURN(FillKernels fill,
                         BindInitializer(request.initializer, request.dtype, request.shape));
  LOSSD_ASSIGN_OR_RETURN(
      NewTensor tensor,
      Admit(engine, {request.naming, request.dtype, request.shape}, request.placement, "shape"));
  Task task = {.commit = [=] { return Commit(engine, tensor); }};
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

// A tensor in another layout. It shares the buffers that are in place; `task` fills the others.
Result<TensorMemory> Rearrange(const TensorMemory& from, const Layout& to, DType dtype,
                               const Shape& shape, const Resident& resident, MemoryPart part,
                               Task& task) {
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
    task.fills.push_back({device, [=](Stream&) { return from.CopyTo(*buffer, offset); }});
  }
  return memory;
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
Result<Task> PrepareCopies(const Engine& engine, const StoredPtr& source, const Layout& layout) {
  const Resident& info = source->info;
  const ActingFor acting(engine.NewClaimant());
  Task task;
  LOSSD_ASSIGN_OR_RETURN(
      const TensorMemory values,
      Rearrange(source->values, layout, info.dtype, info.shape, info, MemoryPart::kWeights, task));
  OptimizerState state = source->optimizer;
  for (auto& [name, tensor] : state.tensors) {
    LOSSD_ASSIGN_OR_RETURN(tensor.memory, Rearrange(tensor.memory, layout, DType::kFloat32,
                                                    tensor.shape, info, MemoryPart::kState, task));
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

// No step may come between a copy's start and its commit.
void StartHeldStill(const Engine& engine, const std::string& name,
                    std::function<Result<Task>()> prepare, const Cancellation& cancellation,
                    ResidentDone done) {
  auto start = [engine, prepare = std::move(prepare), cancellation,
                done = std::move(done)](Result<Access::Grant> grant) mutable {
    if (!grant.ok()) return done(std::move(grant).error());
    Start(engine, prepare(), cancellation,
          [grant = *std::move(grant), done = std::move(done)](Result<Resident> result) mutable {
            grant.reset();
            done(std::move(result));
          });
  };
  engine.store().access().Acquire(Access::Mode::kHoldStill, {name}, cancellation, std::move(start));
}

Result<Task> PrepareMove(const Engine& engine, const ResidentRef& ref, const Placement& to) {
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

Result<Task> PrepareReplicate(const Engine& engine, const ResidentRef& ref,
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
  Start(engine, PrepareCreate(engine, request, cancellation), cancellation, std::move(done));
}

void Move(const Engine& engine, const ResidentRef& ref, const Placement& to,
          const Cancellation& cancellation, ResidentDone done) {
  StartHeldStill(
      engine, ref.name, [=] { return PrepareMove(engine, ref, to); }, cancellation,
      std::move(done));
}

void Replicate(const Engine& engine, const ResidentRef& ref, const std::string& pool,
               const Cancellation& cancellation, ResidentDone done) {
  StartHeldStill(
      engine, ref.name, [=] { return PrepareReplicate(engine, ref, pool); }, cancellation,
      std::move(done));
}

}  // namespace lossd::server
