#include "server/engine/optimizer_state.h"

#include <set>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/engine/contents.h"
#include "server/framework/op.h"

namespace lossd::server {
namespace {

using Residents = std::vector<Resident>;

// A step writes to its state in place, so no memory may end up with two owners.
class Loading {
 public:
  Loading(Engine engine, const LoadStateRequest& request)
      : engine_(std::move(engine)),
        group_(request.group),
        lease_(request.lease),
        recorded_steps_(request.recorded_steps) {}

  Status Add(const NewState& wanted, std::vector<Fill>& fills) {
    LOSSD_ASSIGN_OR_RETURN(const StoredPtr parameter, Claim(wanted.parameter));
    const Resident& info = parameter->info;
    LOSSD_ASSIGN_OR_RETURN(const GroupState group, engine_.trainer().StateOf(info));
    if (info.group != group_) return Refusal(info, "is in another group", "join that group.");
    OptimizerState state = {wanted.steps};
    std::set<std::string> used;
    for (const auto* names : {&wanted.keep, &wanted.set_aside}) {
      for (const std::string& name : *names) {
        LOSSD_ASSIGN_OR_RETURN(const FoundPart part, FindPart(engine_, {info.ref(), name}));
        if (name.empty() || !used.insert(name).second)
          return Refusal(info, "has a state listed twice, or one with no name", "list each once.");
        if (names == &wanted.keep) state.tensors[name] = {part.shape, part.memory};
        if (names == &wanted.set_aside)
          set_aside_.push_back(
              {{.lease = lease_, .origin = name}, part.dtype, part.shape, part.memory});
      }
    }
    for (const auto& [name, ref] : wanted.tensors) {
      LOSSD_ASSIGN_OR_RETURN(const Shape shape, group.optimizer->StateShape(info, name));
      LOSSD_ASSIGN_OR_RETURN(const StoredPtr source, Claim(ref));
      LOSSD_RETURN_IF_ERROR(CheckSource(source->info, name, shape, info));
      LOSSD_ASSIGN_OR_RETURN(TensorMemory memory,
                             Rearrange(source->values, parameter->values.layout(), DType::kFloat32,
                                       shape, info, MemoryPart::kState, fills));
      state.tensors[name] = {shape, std::move(memory)};
      sources_.push_back(source->info.ref());
    }
    states_.emplace_back(info.ref(), std::move(state));
    return Ok{};
  }

  // What can fail comes first. A parameter that has been deleted meanwhile needs no change.
  Result<Residents> Commit() const {
    Store& store = engine_.store();
    LOSSD_ASSIGN_OR_RETURN(const std::vector<StoredPtr> aside, store.Insert(set_aside_));
    if (recorded_steps_) std::ignore = engine_.trainer().RecordSteps(group_, *recorded_steps_);
    for (const ResidentRef& source : sources_) std::ignore = store.Delete(source);
    for (const auto& [parameter, state] : states_) {
      std::ignore = store.Change(parameter, [&, &loaded = state](StoredTensor& tensor) -> Status {
        tensor.optimizer = loaded;
        return Ok{};
      });
    }
    Residents residents;
    for (const StoredPtr& stored : aside) {
      for (const BufferPtr& buffer : stored->Buffers()) buffer->reservation.MarkResident();
      residents.push_back(stored->info);
    }
    return residents;
  }

 private:
  static Violation Refusal(const Resident& resident, const std::string& problem,
                           const std::string& fix) {
    return {.reason = reason::kInvalidValue,
            .arguments = {"states"},
            .message = absl::StrCat("the resident ", Quote(resident.name), " ", problem, "."),
            .fix = fix};
  }

  static Status CheckSource(const Resident& source, const std::string& state, const Shape& shape,
                            const Resident& parameter) {
    if (!source.leased || !source.group.empty())
      return Refusal(source, "has a name or is trained, so cannot be used up",
                     "load a copy of it.");
    if (source.dtype == DType::kFloat32 && source.shape == shape) return Ok{};
    const std::string expected = FormatType(DType::kFloat32, shape);
    const std::string actual = FormatType(source.dtype, source.shape);
    return Violation{
        .reason = reason::kInvalidValue,
        .arguments = {state},
        .message = absl::StrCat(Quote(state), " of ", Quote(parameter.name), " is ", actual,
                                ", but must be ", expected, "."),
        .expected = expected,
        .actual = actual,
        .fix = "load the state of the same kind of optimizer, for a weight of that shape."};
  }

  Result<StoredPtr> Claim(const ResidentRef& ref) {
    LOSSD_ASSIGN_OR_RETURN(StoredPtr stored, engine_.store().Find(ref, "states"));
    if (claimed_.insert(ref.name).second) return stored;
    return Refusal(stored->info, "is listed twice", "list each once.");
  }

  const Engine engine_;
  const std::string group_;
  const std::string lease_;
  const std::optional<int64_t> recorded_steps_;
  std::set<std::string> claimed_;
  std::vector<std::pair<ResidentRef, OptimizerState>> states_;
  std::vector<ResidentRef> sources_;
  std::vector<NewTensor> set_aside_;
};

Status CheckCount(const char* name, int64_t steps) {
  if (steps >= 0 && steps < kTooLarge) return Ok{};
  return BadOption(name, absl::StrCat(steps), "a count", "give 0 for a fresh state.");
}

Result<Task<Residents>> Prepare(const Engine& engine, const LoadStateRequest& request) {
  LOSSD_RETURN_IF_ERROR(CheckCount("recorded_steps", request.recorded_steps.value_or(0)));
  const ActingFor acting(engine.NewClaimant());
  const auto loading = std::make_shared<Loading>(engine, request);
  Task<Residents> task = {.commit = [loading] { return loading->Commit(); }};
  for (const NewState& state : request.states) {
    LOSSD_RETURN_IF_ERROR(CheckCount("steps", state.steps));
    LOSSD_RETURN_IF_ERROR(loading->Add(state, task.fills));
  }
  return task;
}

}  // namespace

void LoadOptimizerState(const Engine& engine, const LoadStateRequest& request,
                        const Cancellation& cancellation, Done<Residents> done) {
  std::vector<std::string> names;
  for (const NewState& state : request.states) {
    names.push_back(state.parameter.name);
    for (const auto& [name, source] : state.tensors) names.push_back(source.name);
  }
  StartHolding<Residents>(
      engine, Holding::kAlone, std::move(names), [=] { return Prepare(engine, request); },
      cancellation, std::move(done));
}

}  // namespace lossd::server
