#ifndef LOSSD_SERVER_STORE_ACCESS_H_
#define LOSSD_SERVER_STORE_ACCESS_H_

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "server/devices/cancellation.h"

namespace lossd::server {

// Who may touch which residents now. A request gets all its names at once, so none can deadlock,
// and nobody blocks for them. Thread-safe. It must be owned by a shared_ptr.
class Access : public std::enable_shared_from_this<Access> {
 public:
  enum class Mode : uint8_t {
    kUse,        // Briefly, beside others: a call.
    kHoldStill,  // For long, beside others: a download. It delays changes, and never uses.
    kChange,     // Alone: a step.
  };

  // The access lasts until the last copy is dropped.
  using Grant = std::shared_ptr<void>;

  // `granted` must not wait. It runs before this returns, or on the thread that ends the wait.
  void Acquire(Mode mode, std::vector<std::string> names, absl::AnyInvocable<void(Grant)> granted);

  // As above, but a cancellation ends the wait with an error, and lets those behind it go on.
  void Acquire(Mode mode, std::vector<std::string> names, const Cancellation& cancellation,
               absl::AnyInvocable<void(Result<Grant>)> granted);

 private:
  struct Request {
    Mode mode;
    std::vector<std::string> names;
    absl::AnyInvocable<void(Result<Grant>)> granted;
    Cancellation cancellation;
    // Its destructor waits for its callback, so it must not run under the lock.
    std::unique_ptr<std::stop_callback<std::function<void()>>> watch;
  };

  bool IsHeld(const std::vector<std::string>& names, Mode mode) const;
  std::list<Request> TakeCancelled();
  std::list<Request> TakeGrantable();
  void GrantWaiting(std::unique_lock<std::mutex> lock);
  void Release(Mode mode, const std::vector<std::string>& names);

  std::mutex mutex_;
  std::map<Mode, std::map<std::string, int>> holders_;
  std::list<Request> waiting_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_STORE_ACCESS_H_
