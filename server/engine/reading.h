#ifndef LOSSD_SERVER_ENGINE_READING_H_
#define LOSSD_SERVER_ENGINE_READING_H_

#include <mutex>

#include "server/engine/contents.h"

namespace lossd::server {

// One version of a resident's values, or of a tensor of its optimizer state, read piece by piece.
// Steps wait for it until it lets go. Each `done` runs before its call returns, or on the thread
// that ends a step. Thread-safe.
class Reading : public std::enable_shared_from_this<Reading> {
 public:
  static void Start(const Engine& engine, Part part, std::optional<RowRange> rows,
                    const Cancellation& cancellation, Done<std::shared_ptr<Reading>> done);

  // With the type and shape of what is read.
  const Resident& info() const { return info_; }
  const Device& device() const { return *device_; }
  int64_t size() const { return ByteCount(info_.dtype, info_.shape); }

  // Gives a copy, which holds nothing up. It fails if the values have changed since LetGo.
  void Read(int64_t offset, int64_t size, const Cancellation& cancellation, Done<SharedBytes> done);

  // Until the next Read, steps go on, and the memory can be freed.
  void LetGo();

 private:
  struct Hold {
    Access::Grant grant;
    TensorMemory memory;
  };

  Reading(Engine engine, Part part, std::optional<RowRange> rows)
      : engine_(std::move(engine)), part_(std::move(part)), rows_(rows) {}

  void TakeHold(const Cancellation& cancellation, Done<Hold> done);
  Result<TensorMemory> FindFirst();
  Result<TensorMemory> FindAgain() const;

  const Engine engine_;
  const Part part_;
  const std::optional<RowRange> rows_;
  int64_t skipped_bytes_ = 0;
  Resident info_;
  const Device* device_ = nullptr;
  std::vector<std::weak_ptr<Buffer>> first_pieces_;
  std::mutex mutex_;
  Hold hold_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_ENGINE_READING_H_
