#ifndef LOSSD_SERVER_MONITOR_METRICS_H_
#define LOSSD_SERVER_MONITOR_METRICS_H_

#include <prometheus/counter.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include "server/devices/reply_buffers.h"
#include "server/engine/request.h"

namespace lossd::server {

// What docs/operations.md lists. Of a client's own text, only the names of a few jobs are labels.
// Thread-safe.
class Metrics final : public CallObserver {
 public:
  Metrics(const Pools& pools, Jobs& jobs, const ReplyBuffers& replies);

  void Observe(const CallRecord& call) override;
  // `sending` is the part of `total` since the reply's first message.
  void ObserveRequest(const std::string& method, const std::string& reason, Seconds total,
                      Seconds sending);
  void CountUnauthenticated() { unauthenticated_.Increment(); }
  void CountCheckpointFailure() { checkpoint_failures_.Increment(); }

  // In Prometheus' text format.
  std::string Text() const;

 private:
  const Pools& pools_;
  Jobs& jobs_;
  const ReplyBuffers& replies_;
  prometheus::Registry registry_;
  prometheus::Family<prometheus::Counter>& calls_;
  prometheus::Family<prometheus::Histogram>& call_seconds_;
  prometheus::Family<prometheus::Counter>& requests_;
  prometheus::Family<prometheus::Histogram>& request_seconds_;
  prometheus::Counter& unauthenticated_;
  prometheus::Counter& checkpoint_failures_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_MONITOR_METRICS_H_
