#include "server/training/batches.h"

#include "common/macros.h"
#include "kernels/math/lane.h"

namespace lossd::server {
namespace {

template <class T>
Result<BufferPtr> UploadList(const std::vector<T>& list, Device& device) {
  const ByteSpan bytes = std::as_bytes(std::span(list));
  LOSSD_ASSIGN_OR_RETURN(BufferPtr buffer, device.ReserveAndAllocate(std::ssize(bytes)));
  LOSSD_RETURN_IF_ERROR(device.Upload(bytes, *buffer, 0));
  return buffer;
}

}  // namespace

void UpdateBatch::Add(const Kernel& kernel) {
  const auto* const update = std::get_if<kernels::Update>(&kernel);
  if (update == nullptr) return kernels_.push_back(kernel);
  parts_.push_back({list_.count, *update});
  list_.rule = update->rule;
  list_.count += update->count;
  list_.width = update->width;
  list_.has_squares |= update->squares != nullptr;
}

Status UpdateBatch::Prepare(Device& device) {
  if (parts_.size() == 1) kernels_.emplace_back(parts_[0].update);
  if (parts_.size() <= 1) return Ok{};
  LOSSD_ASSIGN_OR_RETURN(uploaded_, UploadList(parts_, device));
  list_.parts = reinterpret_cast<const kernels::UpdateList::Part*>(uploaded_->address());
  list_.part_count = std::ssize(parts_);
  kernels_.emplace_back(list_);
  return Ok{};
}

Status UpdateBatch::Run(Stream& stream) const {
  for (const Kernel& kernel : kernels_) stream.Launch(kernel, {});
  return stream.Finish();
}

void NormBatch::Add(std::vector<BufferPtr> squares, int64_t first_rows, float& norm) {
  entries_.push_back({std::move(squares), first_rows, &norm});
}

Status NormBatch::Prepare(Device& device) {
  std::vector<kernels::SumEach::Array> arrays;
  arrays.reserve(entries_.size());
  for (const Entry& entry : entries_) {
    const Buffer& all = *entry.squares[0];
    arrays.push_back(
        {reinterpret_cast<const float*>(all.address()), all.size() / int64_t{sizeof(float)}});
  }
  LOSSD_ASSIGN_OR_RETURN(uploaded_, UploadList(arrays, device));
  LOSSD_ASSIGN_OR_RETURN(sums_,
                         device.ReserveAndAllocate(std::ssize(arrays) * int64_t{sizeof(int64_t)}));
  return Ok{};
}

Status NormBatch::Run(Stream& stream) const {
  for (const Entry& entry : entries_) {
    int64_t offset = entry.first_rows * int64_t{sizeof(float)};
    for (const BufferPtr& other : std::span(entry.squares).subspan(1)) {
      LOSSD_RETURN_IF_ERROR(sums_->device->Copy({other}, *entry.squares[0], offset));
      offset += other->size();
    }
  }
  const kernels::SumEach sum = {
      reinterpret_cast<const kernels::SumEach::Array*>(uploaded_->address()), std::ssize(entries_),
      reinterpret_cast<int64_t*>(sums_->address())};
  stream.Launch(sum, {});
  std::vector<int64_t> words(entries_.size());
  for (size_t i = 0; i < words.size(); ++i) stream.ReadWord(sum.out + i, words[i]);
  LOSSD_RETURN_IF_ERROR(stream.Finish());
  for (size_t i = 0; i < words.size(); ++i)
    *entries_[i].norm = kernels::Sqrt(kernels::FromBits(static_cast<uint32_t>(words[i])));
  return Ok{};
}

}  // namespace lossd::server
