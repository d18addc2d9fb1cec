#include "server/engine/held_gradients.h"

#include "common/macros.h"
#include "common/text.h"
#include "server/framework/op.h"

namespace lossd::server {
namespace {

// Makes one gradient of a shard's terms.
using Reduce = std::function<Result<Gradient>(std::vector<Gradient>, Rows, Device&, Stream&)>;

Result<StoredPtr> FindParameter(const Engine& engine, const Ticket& ticket,
                                const ResidentRef& ref) {
  LOSSD_ASSIGN_OR_RETURN(StoredPtr stored, engine.store().Find(ref, "parameter"));
  if (stored->info.group == ticket.group) return stored;
  return BadOption("parameter", Quote(ref.name), "a resident that this group trains",
                   "join the group with it first.");
}

// The fills give `result` one term for each shard. It must outlive them.
void AddFills(const Engine& engine, const StoredTensor& parameter, const Terms& terms,
              const Reduce& reduce, Terms& result, std::vector<Fill>& fills) {
  const Rows rows = RowsOf(parameter.info.shape);
  const Layout layout = parameter.values.layout();
  for (const RowRange& range : layout.Ranges(rows.count)) result.push_back({range});
  for (size_t i = 0; i < result.size(); ++i) {
    const auto sum = [=, &shard = result[i],
                      &device = *layout.devices[i]](Stream& stream) -> Status {
      LOSSD_ASSIGN_OR_RETURN(std::vector<Gradient> parts,
                             TermsOfRows(terms, shard.rows, rows.width, device, stream));
      LOSSD_ASSIGN_OR_RETURN(
          shard.terms.emplace_back(),
          reduce(std::move(parts), {shard.rows.count, rows.width}, device, stream));
      return Ok{};
    };
    const auto write = [sum, claimant = engine.NewClaimant(),
                        who = DescribeResident(parameter.info.name, parameter.info.origin)](
                           Stream& stream) -> Status {
      const ActingFor acting(claimant);
      const Status status = sum(stream);
      return status.ok() ? status : ForPart(status.error(), MemoryPart::kGradient, who);
    };
    fills.push_back({layout.devices[i], write});
  }
}

Result<Task<Ok>> PrepareScaling(const Engine& engine, const Ticket& ticket,
                                const std::map<std::string, float>& factors) {
  const auto scaled = std::make_shared<Gradients>();
  Task<Ok> task = {.commit = [=] { return engine.trainer().SetGradients(ticket, *scaled); }};
  for (const auto& [name, factor] : factors) {
    LOSSD_ASSIGN_OR_RETURN(const StoredPtr parameter, FindParameter(engine, ticket, {name}));
    LOSSD_ASSIGN_OR_RETURN(const Gradients held,
                           engine.trainer().GradientsOf(ticket, {parameter->info.incarnation}));
    const auto scale = [by = factor](std::vector<Gradient> parts, Rows rows, Device& device,
                                     Stream& stream) -> Result<Gradient> {
      LOSSD_ASSIGN_OR_RETURN(Gradient sum, Sum(std::move(parts), rows, device, stream));
      return Scaled(std::move(sum), by, rows.width, stream);
    };
    for (const auto& [incarnation, terms] : held)
      AddFills(engine, *parameter, terms, scale, (*scaled)[incarnation], task.fills);
  }
  return task;
}

Result<Task<Resident>> PrepareCopy(const Engine& engine, const Ticket& ticket,
                                   const ResidentRef& ref, const Naming& naming) {
  LOSSD_RETURN_IF_ERROR(engine.store().CheckNaming(naming));
  LOSSD_ASSIGN_OR_RETURN(const StoredPtr parameter, FindParameter(engine, ticket, ref));
  const Resident& info = parameter->info;
  LOSSD_ASSIGN_OR_RETURN(Gradients held, engine.trainer().GradientsOf(ticket, {info.incarnation}));
  const auto sums = std::make_shared<Terms>();
  const auto commit = [=] {
    NewTensor copy = {naming, DType::kFloat32, info.shape, {.is_sharded = !info.shards.empty()}};
    for (const ShardTerms& shard : *sums) copy.values.buffers.push_back(shard.terms[0].values);
    return Commit(engine, std::move(copy));
  };
  Task<Resident> task = {.commit = commit};
  AddFills(engine, *parameter, held[info.incarnation], DenseSum, *sums, task.fills);
  return task;
}

}  // namespace

void ScaleGradients(const Engine& engine, const Ticket& ticket,
                    const std::map<std::string, float>& factors, const Cancellation& cancellation,
                    Done<Ok> done) {
  StartTask(engine, PrepareScaling(engine, ticket, factors), cancellation, std::move(done));
}

void CopyGradient(const Engine& engine, const Ticket& ticket, const ResidentRef& parameter,
                  const Naming& naming, const Cancellation& cancellation, ResidentDone done) {
  StartTask(engine, PrepareCopy(engine, ticket, parameter, naming), cancellation, std::move(done));
}

}  // namespace lossd::server
