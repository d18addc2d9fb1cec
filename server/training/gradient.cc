#include "server/training/gradient.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/macros.h"
#include "kernels/math/lane.h"

namespace lossd::server {
namespace {

constexpr int64_t kFloat = sizeof(float);
constexpr int64_t kIndex = sizeof(int64_t);

template <class T>
T* ElementsOf(const BufferPtr& buffer) {
  return reinterpret_cast<T*>(buffer->address());
}

// Waits for them, and returns the first word of `result`, if that is given.
Result<int64_t> Run(const std::vector<Kernel>& kernels, Device& device, Stream& stream,
                    const BufferPtr& result = nullptr) {
  int64_t most = 0;
  for (const Kernel& kernel : kernels) most = std::max(most, device.ScratchBytes(kernel));
  LOSSD_ASSIGN_OR_RETURN(const BufferPtr scratch, device.ReserveAndAllocate(most));
  for (const Kernel& kernel : kernels) stream.Launch(kernel, Scratch(scratch->address(), most));
  int64_t word = 0;
  if (result != nullptr) stream.ReadWord(ElementsOf<int64_t>(result), word);
  LOSSD_RETURN_IF_ERROR(stream.Finish());
  return word;
}

Status Unpark(Gradient& gradient, Device& device) {
  const SharedBytes parked = std::exchange(gradient.parked, {});
  if (parked.owner == nullptr) return Ok{};
  LOSSD_ASSIGN_OR_RETURN(gradient.values, device.ReserveAndAllocate(std::ssize(parked.bytes)));
  return device.Upload(parked.bytes, *gradient.values, 0);
}

// A piece at a time, since room is short.
Status AddParked(const Buffer& sum, ByteSpan parked, Stream& stream) {
  constexpr int64_t kPiece = 256 << 10;
  LOSSD_ASSIGN_OR_RETURN(const BufferPtr piece, sum.device->ReserveAndAllocate(kPiece));
  for (int64_t offset = 0; offset < sum.size(); offset += kPiece) {
    const int64_t size = std::min(kPiece, sum.size() - offset);
    LOSSD_RETURN_IF_ERROR(sum.device->Upload(parked.subspan(offset, size), *piece, 0));
    const kernels::AddRows add = {.in = ElementsOf<float>(piece),
                                  .count = 1,
                                  .width = size / kFloat,
                                  .out = reinterpret_cast<float*>(sum.address() + offset)};
    LOSSD_RETURN_IF_ERROR(Run({add}, *sum.device, stream));
  }
  return Ok{};
}

// The rows and the count of the sum of sparse parts.
Result<Gradient> RowsOfAny(const std::vector<Gradient>& parts, int64_t row_count, Device& device,
                           Stream& stream) {
  int64_t total = 0;
  for (const Gradient& part : parts) total += part.count;
  LOSSD_ASSIGN_OR_RETURN(BufferPtr rows,
                         device.ReserveAndAllocate((1 + std::min(total, row_count)) * kIndex));
  LOSSD_ASSIGN_OR_RETURN(const BufferPtr workspace,
                         device.ReserveAndAllocate((3 * total + 1) * kIndex));
  auto* const all = ElementsOf<int64_t>(workspace);
  int64_t* const order = all + total;
  int64_t* const spare = order + total;

  std::vector<Kernel> kernels;
  int64_t listed = 0;
  for (const Gradient& part : parts) {
    // As a copy: no row can be bad.
    kernels.emplace_back(kernels::WidenIndices{.in = {part.row_numbers()},
                                               .count = part.count,
                                               .highest = INT64_MAX,
                                               .out = all + listed});
    listed += part.count;
  }
  kernels.emplace_back(kernels::SortByRow{all, total, row_count, order, spare});
  kernels.emplace_back(kernels::DistinctRows{{.rows = all, .count = total},
                                             order,
                                             spare,
                                             ElementsOf<int64_t>(rows) + 1,
                                             ElementsOf<int64_t>(rows)});
  LOSSD_ASSIGN_OR_RETURN(const int64_t count, Run(kernels, device, stream, rows));
  return Gradient{nullptr, std::move(rows), count};
}

Kernel AddTo(const Gradient& sum, const Gradient& part, int64_t width) {
  kernels::AddRows add = {.in = part.floats(),
                          .rows = part.row_numbers(),
                          .count = part.count,
                          .width = width,
                          .out = ElementsOf<float>(sum.values),
                          .out_rows = sum.row_numbers(),
                          .out_count = sum.count,
                          .terms = part.terms()};
  // A vector is quicker as one row.
  if (part.rows == nullptr && width <= 1) std::swap(add.count, add.width);
  return add;
}

// Only -0 leaves every term as it is, so that it cannot matter when terms were summed.
Kernel Clear(const Buffer& floats) {
  return kernels::Fill{floats.address(), floats.size() / kFloat, kFloat, kernels::ToBits(-0.0F)};
}

// `sum` comes with its rows, and gets its values.
Result<Gradient> AddUp(const std::vector<Gradient>& parts, Gradient sum, int64_t width,
                       Device& device, Stream& stream) {
  LOSSD_ASSIGN_OR_RETURN(sum.values, device.ReserveAndAllocate(sum.count * width * kFloat));
  std::vector<Kernel> kernels = {Clear(*sum.values)};
  for (const Gradient& part : parts) {
    if (part.values != nullptr) {
      kernels.push_back(AddTo(sum, part, width));
      continue;
    }
    LOSSD_RETURN_IF_ERROR(Run(std::exchange(kernels, {}), device, stream));
    LOSSD_RETURN_IF_ERROR(AddParked(*sum.values, part.parked.bytes, stream));
  }
  LOSSD_RETURN_IF_ERROR(Run(kernels, device, stream));
  return sum;
}

// A parameter may have moved since its gradient was made. Terms that have moved are summed at once,
// since their buffer may have other tables' too.
Status Fetch(Gradient& gradient, int64_t width, Device& device, Stream& stream) {
  const bool has_moved = gradient.unsummed && gradient.values->device != &device;
  for (BufferPtr* buffer : {&gradient.values, &gradient.rows}) {
    if (*buffer == nullptr) continue;
    LOSSD_ASSIGN_OR_RETURN(*buffer, device.Bring(*buffer));
  }
  return has_moved ? SumTerms(gradient, width, device, stream) : Ok{};
}

// What a term of the rows `from` has of the rows `to`. It is rare, so the host picks them.
Result<Gradient> Slice(const Gradient& term, RowRange from, RowRange to, int64_t width,
                       Device& device) {
  const int64_t skipped = term.rows == nullptr ? std::max<int64_t>(to.first - from.first, 0) : 0;
  const int64_t count =
      term.rows == nullptr ? std::min(from.end(), to.end()) - from.first - skipped : term.count;
  std::vector<int64_t> rows(width == 0 ? 0 : count);
  std::iota(rows.begin(), rows.end(), skipped);
  if (term.rows != nullptr) {
    LOSSD_ASSIGN_OR_RETURN(const SharedBytes listed,
                           term.rows->device->Download(term.rows, (1 + term.first) * kIndex,
                                                       std::ssize(rows) * kIndex));
    std::ranges::copy(listed.bytes, reinterpret_cast<std::byte*>(rows.data()));
  }
  for (int64_t& row : rows) row += from.first - to.first;
  const int64_t first = std::ranges::lower_bound(rows, 0) - rows.begin();
  Gradient slice = {.count = std::ranges::lower_bound(rows, to.count) - rows.begin() - first};
  LOSSD_ASSIGN_OR_RETURN(slice.rows, device.ReserveAndAllocate((1 + slice.count) * kIndex));
  LOSSD_ASSIGN_OR_RETURN(slice.values, device.ReserveAndAllocate(slice.count * width * kFloat));
  rows.insert(rows.begin() + first, slice.count);
  LOSSD_RETURN_IF_ERROR(device.Upload(
      std::as_bytes(std::span(rows).subspan(first, 1 + slice.count)), *slice.rows, 0));
  const BufferRange values = {term.values, (skipped + first) * width * kFloat,
                              slice.values->size()};
  LOSSD_RETURN_IF_ERROR(
      term.values != nullptr
          ? device.Copy(values, *slice.values, 0)
          : device.Upload(term.parked.bytes.subspan(values.offset, values.size), *slice.values, 0));
  return slice;
}

// A dense term would have to be copied at the step, which needs the room for its state.
bool IsDueForASum(const std::vector<Gradient>& terms, int64_t width) {
  constexpr size_t kMostTerms = 256;  // Each request copies the list.
  if (terms.size() == 1) return false;
  int64_t later_bytes = 0;
  for (const Gradient& term : std::span(terms).subspan(1)) {
    const auto held = static_cast<int64_t>(term.share * static_cast<double>(term.values->size()));
    later_bytes += std::max(held, term.count * width * kFloat);
  }
  return terms[0].rows == nullptr || terms.size() > kMostTerms ||
         later_bytes >= terms[0].count * width * kFloat;
}

}  // namespace

const int64_t* Gradient::row_numbers() const {
  return rows == nullptr ? nullptr : ElementsOf<int64_t>(rows) + 1 + first;
}

std::set<BufferPtr> BuffersOf(const Gradients& gradients) {
  std::set<BufferPtr> buffers;
  for (const auto& [incarnation, shards] : gradients) {
    for (const ShardTerms& shard : shards) {
      for (const Gradient& term : shard.terms) {
        if (term.values != nullptr) buffers.insert(term.values);
        if (term.rows != nullptr) buffers.insert(term.rows);
      }
    }
  }
  return buffers;
}

Result<std::vector<Gradient>> TermsOfRows(const Terms& all, RowRange rows, int64_t width,
                                          Device& device, Stream& stream) {
  std::vector<Gradient> terms;
  for (const ShardTerms& shard : all) {
    if (shard.rows == rows) return shard.terms;
    if (shard.rows.end() <= rows.first || rows.end() <= shard.rows.first) continue;
    for (Gradient term : shard.terms) {
      if (term.unsummed) LOSSD_RETURN_IF_ERROR(Fetch(term, width, device, stream));
      LOSSD_RETURN_IF_ERROR(SumTerms(term, width, device, stream));
      LOSSD_ASSIGN_OR_RETURN(terms.emplace_back(), Slice(term, shard.rows, rows, width, device));
    }
  }
  return terms;
}

Status SumTerms(Gradient& gradient, int64_t width, Device& device, Stream& stream) {
  if (!gradient.unsummed) return Ok{};
  const Gradient rows = {nullptr, gradient.rows, gradient.count, gradient.first};
  LOSSD_ASSIGN_OR_RETURN(gradient, AddUp({gradient}, rows, width, device, stream));
  return Ok{};
}

Result<Gradient> Sum(std::vector<Gradient> parts, Rows shard, Device& device, Stream& stream) {
  for (Gradient& part : parts) LOSSD_RETURN_IF_ERROR(Fetch(part, shard.width, device, stream));
  if (parts.size() == 1) {
    LOSSD_RETURN_IF_ERROR(Unpark(parts[0], device));
    return parts[0];
  }
  Gradient sum = {.count = shard.count};
  if (std::ranges::all_of(parts, [](const Gradient& part) { return part.rows != nullptr; })) {
    LOSSD_ASSIGN_OR_RETURN(sum, RowsOfAny(parts, shard.count, device, stream));
  }
  return AddUp(parts, std::move(sum), shard.width, device, stream);
}

Result<Gradient> DenseSum(std::vector<Gradient> parts, Rows shard, Device& device, Stream& stream) {
  for (Gradient& part : parts) LOSSD_RETURN_IF_ERROR(Fetch(part, shard.width, device, stream));
  return AddUp(parts, {.count = shard.count}, shard.width, device, stream);
}

Result<Gradient> Scaled(Gradient gradient, float factor, int64_t width, Stream& stream) {
  Device& device = *gradient.values->device;
  const int64_t count = gradient.count * width;
  LOSSD_ASSIGN_OR_RETURN(BufferPtr scaled, device.ReserveAndAllocate(count * kFloat));
  if (count > 0) {
    // A step of plain SGD, up the gradient from zero.
    const kernels::Update ascent = {.rates = {.scale = factor, .rate = -1},
                                    .gradient = gradient.floats(),
                                    .count = gradient.count,
                                    .width = width,
                                    .weights = {scaled->address()},
                                    .terms = gradient.terms()};
    LOSSD_RETURN_IF_ERROR(Run({Clear(*scaled), ascent}, device, stream));
  }
  return Gradient{std::move(scaled), std::move(gradient.rows), gradient.count, gradient.first};
}

Status AddTerm(std::vector<Gradient>& terms, Gradient latest, Rows shard, Stream& stream) {
  Device& device = *latest.values->device;
  if (latest.rows == nullptr && terms.size() == 1 && terms[0].values == nullptr) {
    LOSSD_RETURN_IF_ERROR(AddParked(*latest.values, terms[0].parked.bytes, stream));
    terms.clear();
  } else if (latest.rows == nullptr && !terms.empty()) {
    LOSSD_ASSIGN_OR_RETURN(const Gradient earlier, Sum(terms, shard, device, stream));
    LOSSD_RETURN_IF_ERROR(Run({AddTo(latest, earlier, shard.width)}, device, stream));
    terms.clear();
  }
  terms.push_back(std::move(latest));
  if (!IsDueForASum(terms, shard.width)) return Ok{};
  LOSSD_ASSIGN_OR_RETURN(Gradient sum, Sum(terms, shard, device, stream));
  terms = {std::move(sum)};
  return Ok{};
}

}  // namespace lossd::server
