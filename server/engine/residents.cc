#include "server/engine/residents.h"

#include "common/macros.h"
#include "common/text.h"
#include "server/engine/admission.h"
#include "server/engine/placement.h"
#include "server/engine/tensor_checks.h"
#include "server/ops/initializers.h"
#include "server/runtime/phase.h"

namespace lossd::server {
namespace {

// Work that has been checked and admitted, and the device whose thread is to do it.
struct Task {
  Device* device;
  std::function<Status(Stream&)> fill;       // Writes only new buffers.
  std::function<Result<Resident>()> commit;  // Changes the store.
  std::shared_ptr<void> load;                // Counts it on its device.
};

Result<Resident> Perform(const Task& task, const Cancellation& cancellation,
                         const DeviceTurn& turn) {
  LOSSD_ASSIGN_OR_RETURN(Stream & stream, turn);
  LOSSD_RETURN_IF_ERROR(task.fill(stream));
  LOSSD_RETURN_IF_ERROR(cancellation.Check());
  return task.commit();
}

void Start(const Engine& engine, Result<Task> prepared, const Cancellation& cancellation,
           ResidentDone done) {
  if (!prepared.ok()) return done(std::move(prepared).error());
  Device* const device = prepared->device;
  Result<std::shared_ptr<void>> load = JoinQueue(*device, engine.max_queued_calls);
  if (!load.ok()) return done(std::move(load).error());
  prepared->load = *std::move(load);
  auto take_turn = [task = *std::move(prepared), cancellation,
                    done = std::move(done)](const DeviceTurn& turn) mutable {
    Result<Resident> result = Perform(task, cancellation, turn);
    task = {};  // Frees what it held before the client hears back.
    done(std::move(result));
  };
  RunOnDevice(*device, cancellation, std::move(take_turn));
}

Result<NewTensor> Admit(const Engine& engine, NewTensor tensor, const Placement& placement,
                        const std::string& blamed) {
  LOSSD_RETURN_IF_ERROR(engine.store().CheckNaming(tensor.naming));
  LOSSD_ASSIGN_OR_RETURN(Device* const device, PlaceTensor(engine.pools, placement));
  const ActingFor acting(engine.NewClaimant());
  const Resident described = {.name = tensor.naming.name, .origin = tensor.naming.origin};
  LOSSD_ASSIGN_OR_RETURN(tensor.buffer, AllocatePart(*device, ByteCount(tensor.dtype, tensor.shape),
                                                     described, MemoryPart::kWeights, blamed));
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
  const auto fill_buffer = [fill, cancellation, buffer = tensor.buffer](Stream& stream) {
    for (const Kernel& kernel : fill(buffer->address()))
      stream.LaunchCancellable(kernel, {}, cancellation);
    return stream.Finish();
  };
  return Task{tensor.buffer->device, fill_buffer, [=] { return Commit(engine, tensor); }};
}

Violation InTraining(const Resident& resident) {
  return {.reason = reason::kDeviceMismatch,
          .arguments = {"name"},
          .message = Quote(resident.name) + " is in training, so cannot be replicated.",
          .fix = "take it out of its group first, or replicate a copy."};
}

// Leaves the resident on each of `devices`, and nowhere else if it `moves`. It must be held still.
Result<Task> PrepareCopies(const Engine& engine, const ResidentRef& ref,
                           const std::vector<Device*>& devices, bool moves) {
  LOSSD_ASSIGN_OR_RETURN(const StoredPtr source, engine.store().Find(ref));
  if (!moves && !source->info.group.empty()) return InTraining(source->info);
  std::vector<std::pair<BufferPtr, BufferPtr>> copies;  // From, and to.
  const ActingFor acting(engine.NewClaimant());
  const auto copy = [&](const BufferPtr& from, Device* device,
                        MemoryPart part) -> Result<BufferPtr> {
    if (from->device == device) return from;
    LOSSD_ASSIGN_OR_RETURN(BufferPtr to,
                           AllocatePart(*device, from->size(), source->info, part, "name"));
    return copies.emplace_back(from, std::move(to)).second;
  };
  std::vector<BufferPtr> replicas;
  for (Device* device : devices) {
    const BufferPtr there = source->On(device);
    LOSSD_ASSIGN_OR_RETURN(replicas.emplace_back(),
                           copy(there ? there : source->Readable(), device, MemoryPart::kWeights));
  }
  OptimizerState state = source->optimizer;
  for (auto& [name, tensor] : state.tensors) {
    LOSSD_ASSIGN_OR_RETURN(tensor.buffer, copy(tensor.buffer, devices.front(), MemoryPart::kState));
  }

  const auto fill = [copies](Stream& /*stream*/) -> Status {
    for (const auto& [from, to] : copies) LOSSD_RETURN_IF_ERROR(to->device->Copy(from, *to));
    return Ok{};
  };
  const auto change = [=](StoredTensor& tensor) -> Status {
    if (moves) tensor.replicas.clear();
    for (const BufferPtr& replica : replicas) {
      if (tensor.On(replica->device) == nullptr) tensor.replicas.push_back(replica);
    }
    tensor.optimizer = state;
    return Ok{};
  };
  const auto commit = [=]() -> Result<Resident> {
    // By incarnation, in case another tensor took the name during the copy.
    LOSSD_ASSIGN_OR_RETURN(const StoredPtr stored,
                           engine.store().Change(source->info.ref(), change));
    return stored->info;
  };
  return Task{devices.front(), fill, commit};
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
  if (to.device.empty()) {
    return Violation{.reason = reason::kMissingArgument,
                     .arguments = {"device"},
                     .message = "'device' is missing.",
                     .fix = "name the device to move the tensor to."};
  }
  LOSSD_ASSIGN_OR_RETURN(Device* const device, PlaceTensor(engine.pools, to));
  return PrepareCopies(engine, ref, {device}, /*moves=*/true);
}

Result<Task> PrepareReplicate(const Engine& engine, const ResidentRef& ref,
                              const std::string& name) {
  LOSSD_ASSIGN_OR_RETURN(const Pool* const pool,
                         engine.pools.FindPool(name.empty() ? "default" : name));
  const std::vector<Device*> devices = pool->HealthyDevices();
  if (devices.empty()) return pool->devices.front()->Health().error();
  return PrepareCopies(engine, ref, devices, /*moves=*/false);
}

}  // namespace

Result<BufferPtr> AllocatePart(Device& device, int64_t bytes, const Resident& resident,
                               MemoryPart part, const std::string& blamed) {
  Result<BufferPtr> buffer = device.AllocateToStay(bytes);
  if (buffer.ok()) return buffer;
  return ForPart(Blaming(std::move(buffer).error(), blamed), part,
                 DescribeResident(resident.name, resident.origin));
}

Result<NewTensor> PreparePut(const Engine& engine, const Naming& naming, const Placement& placement,
                             const InlineTensor& tensor) {
  LOSSD_RETURN_IF_ERROR(CheckInline("tensor", tensor));
  LOSSD_ASSIGN_OR_RETURN(NewTensor admitted,
                         Admit(engine, {naming, tensor.dtype, tensor.shape}, placement, "tensor"));
  LOSSD_RETURN_IF_ERROR(admitted.buffer->device->Upload(tensor.bytes, *admitted.buffer, 0));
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
