#ifndef LOSSD_CLIENT_CPP_STREAMING_KINDS_H_
#define LOSSD_CLIENT_CPP_STREAMING_KINDS_H_

#include <map>
#include <mutex>
#include <string>

namespace lossd::client {

// The kinds of request that have lately had large results, which spares the small ones a unary call
// that would be refused. Thread-safe.
class StreamingKinds {
 public:
  bool Has(const std::string& kind) {
    const std::lock_guard lock(mutex_);
    return streams_left_.contains(kind);
  }

  void Note(const std::string& kind, bool was_large) {
    constexpr int kStreamsAfterALargeResult = 4;
    const std::lock_guard lock(mutex_);
    int& left = streams_left_[kind];
    left = was_large ? kStreamsAfterALargeResult : left - 1;
    if (left <= 0) streams_left_.erase(kind);
  }

 private:
  std::mutex mutex_;
  std::map<std::string, int> streams_left_;
};

}  // namespace lossd::client

#endif  // LOSSD_CLIENT_CPP_STREAMING_KINDS_H_
