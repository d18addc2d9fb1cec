#include "server/training/gradient.h"

#include <algorithm>
#include <cstring>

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

template <class T>
Result<T> ReadFirst(const BufferPtr& buffer) {
  LOSSD_ASSIGN_OR_RETURN(const SharedBytes read, buffer->device->Download(buffer, 0, sizeof(T)));
  T value;
  std::memcpy(&value, read.bytes.data(), sizeof(T));
  return value;
}

Status Run(const std::vector<Kernel>& kernels, Device& device, Stream& stream) {
  int64_t most = 0;
  for (const Kernel& kernel : kernels) most = std::max(most, device.ScratchBytes(kernel));
  LOSSD_ASSIGN_OR_RETURN(const BufferPtr scratch, device.ReserveAndAllocate(most));
  for (const Kernel& kernel : kernels) stream.Launch(kernel, Scratch(scratch->address(), most));
  return stream.Finish();
}

// A parameter may have moved since its gradient was made.
Status Fetch(Gradient& gradient, Device& device) {
  for (BufferPtr* buffer : {&gradient.values, &gradient.rows}) {
    if (*buffer == nullptr) continue;
    LOSSD_ASSIGN_OR_RETURN(*buffer, device.Bring(*buffer));
  }
  return Ok{};
}

// The `rows` of the sum of sparse parts.
Result<BufferPtr> RowsOfAny(const std::vector<Gradient>& parts, int64_t row_count, Device& device,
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
  LOSSD_RETURN_IF_ERROR(Run(kernels, device, stream));
  return rows;
}

Kernel AddTo(const Gradient& sum, const Gradient& part, const Shape& shape) {
  return kernels::AddRows{part.floats(),
                          part.row_numbers(),
                          part.count,
                          RowsOf(shape).width,
                          ElementsOf<float>(sum.values),
                          sum.row_numbers(),
                          sum.count};
}

// A dense term would have to be copied at the step, which needs the room for its state.
bool IsDueForASum(const Terms& terms, const Shape& shape) {
  constexpr size_t kMostTerms = 256;  // Each request copies the list.
  if (terms.size() == 1) return false;
  int64_t later_bytes = 0;
  for (const Gradient& term : std::span(terms).subspan(1)) later_bytes += term.values->size();
  return terms[0].rows == nullptr || terms.size() > kMostTerms ||
         later_bytes >= terms[0].count * RowsOf(shape).width * kFloat;
}

}  // namespace

Rows RowsOf(const Shape& shape) {
  if (shape.size() < 2) return {1, ElementCount(shape)};
  return {shape[0], ElementCount(Shape(shape.begin() + 1, shape.end()))};
}

const int64_t* Gradient::row_numbers() const {
  return rows == nullptr ? nullptr : ElementsOf<int64_t>(rows) + 1;
}

std::vector<BufferPtr> BuffersOf(const Gradients& gradients) {
  std::vector<BufferPtr> buffers;
  for (const auto& [incarnation, terms] : gradients) {
    for (const Gradient& term : terms) {
      buffers.push_back(term.values);
      if (term.rows != nullptr) buffers.push_back(term.rows);
    }
  }
  return buffers;
}

Result<Gradient> MakeGradient(BufferPtr values, BufferPtr rows, const Shape& shape) {
  Gradient gradient = {std::move(values), std::move(rows), RowsOf(shape).count};
  if (gradient.rows == nullptr) return gradient;
  LOSSD_ASSIGN_OR_RETURN(gradient.count, ReadFirst<int64_t>(gradient.rows));
  return gradient;
}

Result<Gradient> Sum(std::vector<Gradient> parts, const Shape& shape, Device& device,
                     Stream& stream) {
  for (Gradient& part : parts) LOSSD_RETURN_IF_ERROR(Fetch(part, device));
  if (parts.size() == 1) return parts[0];
  BufferPtr rows;
  if (std::ranges::all_of(parts, [](const Gradient& part) { return part.rows != nullptr; })) {
    LOSSD_ASSIGN_OR_RETURN(rows, RowsOfAny(parts, RowsOf(shape).count, device, stream));
  }
  LOSSD_ASSIGN_OR_RETURN(Gradient sum, MakeGradient(nullptr, std::move(rows), shape));
  const int64_t count = sum.count * RowsOf(shape).width;
  LOSSD_ASSIGN_OR_RETURN(sum.values, device.ReserveAndAllocate(count * kFloat));
  std::vector<Kernel> kernels = {kernels::Fill{sum.values->address(), count, kFloat, 0}};
  for (const Gradient& part : parts) kernels.push_back(AddTo(sum, part, shape));
  LOSSD_RETURN_IF_ERROR(Run(kernels, device, stream));
  return sum;
}

Status AddTerm(Terms& terms, Gradient latest, const Shape& shape, Stream& stream) {
  Device& device = *latest.values->device;
  if (latest.rows == nullptr && !terms.empty()) {
    LOSSD_ASSIGN_OR_RETURN(const Gradient earlier, Sum(terms, shape, device, stream));
    LOSSD_RETURN_IF_ERROR(Run({AddTo(latest, earlier, shape)}, device, stream));
    terms.clear();
  }
  terms.push_back(std::move(latest));
  if (!IsDueForASum(terms, shape)) return Ok{};
  LOSSD_ASSIGN_OR_RETURN(Gradient sum, Sum(terms, shape, device, stream));
  terms = {std::move(sum)};
  return Ok{};
}

Result<float> Norm(const Gradient& gradient, const Shape& shape, Stream& stream) {
  Device& device = *gradient.values->device;
  const int64_t count = gradient.count * RowsOf(shape).width;
  const int64_t tiles = kernels::CeilDiv(count, kernels::kTile);
  LOSSD_ASSIGN_OR_RETURN(const BufferPtr sums, device.ReserveAndAllocate((1 + tiles) * kFloat));
  auto* const total = ElementsOf<float>(sums);
  LOSSD_RETURN_IF_ERROR(
      Run({kernels::SumTiles{{gradient.floats()}, count, total + 1, /*squares=*/true},
           kernels::SumTree{total + 1, tiles, total}},
          device, stream));
  LOSSD_ASSIGN_OR_RETURN(const float squares, ReadFirst<float>(sums));
  return kernels::Sqrt(squares);
}

}  // namespace lossd::server
