#include "server/ops/table.h"

#include <algorithm>
#include <bit>

#include "kernels/math/lane.h"
#include "server/ops/bags.h"
#include "server/ops/lookup.h"

namespace lossd::server {
namespace {

// Row numbers, counted from the shard's first. Those of earlier shards become negative.
const int64_t* Localize(const int64_t* rows, int64_t count, int64_t most, Shard& shard) {
  const kernels::WidenIndices copy = {.in = {shard.Receive(rows, count, most)},
                                      .count = count,
                                      .highest = INT64_MAX,
                                      .out = shard.Workspace<int64_t>(most),
                                      .shift = -shard.rows().first};
  shard.Launch(copy);
  return copy.out;
}

// Shards are cut between blocks of rows. With each block as a table, a row's number is its key.
std::vector<kernels::TableEntry> BlocksOf(std::vector<Shard>& shards, int64_t width) {
  std::vector<kernels::TableEntry> blocks;
  for (Shard& shard : shards) {
    const kernels::FloatsIn rows = shard.Floats("weight");
    for (int64_t first = 0; first < shard.rows().count; first += kernels::kBlock)
      blocks.push_back({From(rows, first * width).data});
  }
  return blocks;
}

}  // namespace

Table::Table(const BoundCall& call, Program& program, const kernels::Lookup& lookup, bool has_bags)
    : call_(call),
      program_(program),
      lookup_(lookup),
      has_bags_(has_bags),
      shards_(program.ShardsOf("weight")) {}

void Table::Split() {
  if (!shares_.empty()) return;
  const int64_t rows = call_["weight"].shape[0];
  distinct_ = {.lookup = lookup_,
               .order = EmitSort(program_, lookup_, rows),
               .slots = program_.Workspace<int64_t>(lookup_.count + 1),
               .rows = program_.Workspace<int64_t>(std::min(lookup_.count, rows)),
               .found = program_.Workspace<int64_t>(1)};
  if (!has_bags_) distinct_.lookup.padding_row = -1;
  program_.Launch(distinct_);
  std::vector<std::pair<size_t, size_t>> ends;
  for (const Shard& shard : shards_) {
    auto* const below = program_.Workspace<int64_t>(2);
    program_.Launch(kernels::CountBelow{.lookup = distinct_.lookup,
                                        .order = distinct_.order,
                                        .slots = distinct_.slots,
                                        .row = shard.rows().end(),
                                        .out = below});
    const size_t positions = program_.Read(below);
    ends.emplace_back(positions, program_.Read(From(below, 1)));
  }
  program_.AwaitCounts();
  Share share = {};
  for (const Shard& shard : shards_) {
    const std::optional<int64_t> positions = program_.Word(ends[shard.index()].first);
    const std::optional<int64_t> distinct = program_.Word(ends[shard.index()].second);
    const auto up_to = [](RowRange before, int64_t end) {
      return RowRange{before.end(), end - before.end()};
    };
    const int64_t most = std::min(lookup_.count, shard.rows().count);
    share = positions && distinct
                ? Share{up_to(share.positions, *positions), up_to(share.distinct, *distinct), most,
                        true}
                : Share{{0, most > 0 ? lookup_.count : 0}, {0, most}, most, false};
    shares_.push_back(share);
  }
}

kernels::Lookup Table::Fetch() {
  if (shards_.size() == 1) return lookup_;
  // Bags read shards in the host's memory where they lie, unless listing those would cost more.
  const int64_t blocks = kernels::CeilDiv(call_["weight"].shape[0], kernels::kBlock);
  if (has_bags_ && call_.is_in_host_memory && 0 < blocks && blocks <= lookup_.count) {
    kernels::Lookup in_place = lookup_;
    in_place.tables = {program_.Upload(BlocksOf(shards_, lookup_.width)), blocks,
                       std::countr_zero(unsigned{kernels::kBlock})};
    return in_place;
  }
  Split();
  const DType type = ResultType(lookup_.table.type);
  const int64_t width = lookup_.width;
  // One more row stands for the padding, which is never used.
  const int64_t most = std::min(lookup_.count, call_["weight"].shape[0]);
  const kernels::FloatsOut fetched = program_.Workspace(type, {most + 1, width});
  const auto place_of = [&](const Shard& shard) {
    return From(fetched, shares_[shard.index()].distinct.first * width);
  };
  std::vector<kernels::FloatsOut> gathered;
  for (Shard& shard : shards_) {
    const Share& share = shares_[shard.index()];
    const int64_t* const rows = Localize(From(distinct_.rows, share.distinct.first),
                                         share.distinct.count, share.most_distinct, shard);
    gathered.push_back(shard.reaches_home() ? place_of(shard)
                                            : shard.Workspace(type, {share.most_distinct, width}));
    shard.Launch(kernels::Gather{{shard.Floats("weight"), width, rows, share.distinct.count},
                                 gathered.back()});
  }
  const kernels::NumberRows number = {.lookup = distinct_.lookup,
                                      .order = distinct_.order,
                                      .slots = distinct_.slots,
                                      .padding_place = most,
                                      .out = program_.Workspace<int64_t>(lookup_.count)};
  program_.Launch(number);
  program_.Join();
  for (const Shard& shard : shards_) {
    if (shard.reaches_home()) continue;
    program_.Fetch(shard, gathered[shard.index()].data, place_of(shard).data,
                   ByteCount(type, {{shares_[shard.index()].distinct.count, width}}));
  }
  return {{fetched.data, type}, width, number.out, lookup_.count, most};
}

void Table::EmitGradient(kernels::SegmentSum sum, int64_t bags) {
  if (!call_.WantsGradient("weight")) return;
  sum.lookup = lookup_;
  sum.divide_by_frequency = call_.options.Flag("scale_grad_by_freq");
  if (shards_.size() == 1) {
    sum.order = EmitSort(program_, lookup_, call_["weight"].shape[0]);
    return Sum(sum, bags, std::nullopt, shards_[0]);
  }
  shares_.empty() ? Split() : program_.Join();
  for (Shard& shard : shards_) {
    const Share& share = shares_[shard.index()];
    Sum(Send(sum, bags, shard), bags, share.is_counted ? share.distinct.count : 0, shard);
  }
}

// The same sum, of a shard's own positions.
kernels::SegmentSum Table::Send(kernels::SegmentSum sum, int64_t bags, Shard& shard) const {
  const Share& share = shares_[shard.index()];
  const auto moved = [&](int64_t count) { return share.positions.count > 0 ? count : 0; };
  const auto room = [&](int64_t count) { return share.most_distinct > 0 ? count : 0; };
  const auto send = [&](auto& elements, int64_t count) {
    elements = shard.Receive(elements, moved(count), room(count));
  };
  const int64_t count = lookup_.count;
  const int64_t padding = lookup_.padding_row - shard.rows().first;
  sum.lookup.rows = Localize(lookup_.rows, moved(count), room(count), shard);
  sum.lookup.count = share.positions.count;
  sum.lookup.padding_row = std::max<int64_t>(padding, -1);
  sum.order = shard.Receive(From(distinct_.order, share.positions.first), share.positions.count,
                            room(count));
  send(sum.upstream, bags * lookup_.width);
  if (!has_bags_) return sum;
  send(sum.trace.bag_of, count);
  send(sum.trace.sizes, bags);
  if (sum.mode == kernels::BagMode::kMax) send(sum.trace.winners, bags * lookup_.width);
  if (call_.Has(kSampleWeights)) send(sum.sample_weights, count);
  return sum;
}

void Table::Sum(kernels::SegmentSum sum, int64_t bags, std::optional<int64_t> distinct,
                Shard& shard) const {
  const int64_t most_rows = std::min(lookup_.count, shard.rows().count);
  if (call_.Accumulates("weight") && has_bags_ && sum.mode != kernels::BagMode::kMax) {
    const TermsLayout terms = LayOutTerms(call_, bags, lookup_.width, most_rows);
    if (terms.bytes() < ByteCount(DType::kFloat32, {{most_rows, lookup_.width}})) {
      EmitTerms(shard, "weight", sum, bags, terms);
      return;
    }
  }
  if (call_.Accumulates("weight")) {
    auto* const slots = shard.Workspace<int64_t>(lookup_.count + 1);
    const auto list = [&](int64_t* listed, int64_t* rows) -> Kernel {
      return kernels::DistinctRows{sum.lookup, sum.order, slots, rows, listed};
    };
    sum.out = {shard.SparseGradient("weight", most_rows, distinct, list)};
    sum.slots = slots;
  } else {
    sum.out = shard.Gradient("weight");
    shard.Zero(sum.out.data, sum.out.type, shard.rows().count * lookup_.width);
  }
  shard.Launch(sum);
}

}  // namespace lossd::server
