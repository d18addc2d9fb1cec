#include "server/monitor/metrics.h"

#include <prometheus/gauge.h>
#include <prometheus/text_serializer.h>

namespace lossd::server {
namespace {

template <class Metric>
prometheus::Family<Metric>& Declare(prometheus::Registry& registry, const char* name,
                                    const char* help) {
  return prometheus::detail::Builder<Metric>().Name(name).Help(help).Register(registry);
}

void Time(prometheus::Family<prometheus::Histogram>& family, prometheus::Labels labels,
          const char* stage, Seconds time) {
  labels["stage"] = stage;
  family
      .Add(labels, std::vector{1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0})
      .Observe(time.count());
}

std::vector<prometheus::MetricFamily> ReadDevices(const Pools& pools, const ReplyBuffers& replies) {
  prometheus::Registry now;
  for (const Device* device : pools.all().devices) {
    const auto set = [&](const char* name, const char* help, int64_t value) {
      Declare<prometheus::Gauge>(now, name, help)
          .Add({{"device", device->name()}})
          .Set(static_cast<double>(value));
    };
    const MemoryBudget::Usage usage = device->memory().usage();
    set("lossd_device_healthy", "1 until the device fails.", device->IsHealthy() ? 1 : 0);
    set("lossd_device_open_calls", "Calls that are placed and have not ended.",
        device->active_calls());
    set("lossd_memory_limit_bytes", "The device's budget.", usage.limit);
    set("lossd_memory_used_bytes", "What is reserved of it.", usage.used);
    set("lossd_memory_resident_bytes", "The part that will not come free by waiting.",
        usage.resident);
    const MemoryBudget::Usage buffers = replies.usage(*device);
    set("lossd_buffer_limit_bytes", "The device's share of the host's buffers for replies.",
        buffers.limit);
    set("lossd_buffer_used_bytes", "What is reserved of it.", buffers.used);
  }
  auto& missing =
      Declare<prometheus::Gauge>(now, "lossd_device_missing", "1 for a GPU that it should have.");
  for (const Device* device : pools.all().devices) missing.Add({{"device", device->name()}});
  for (const std::string& name : pools.missing()) missing.Add({{"device", name}}).Set(1);
  return now.Collect();
}

std::vector<prometheus::MetricFamily> ReadJobs(Jobs& jobs) {
  constexpr int kMostNamed = 32;
  prometheus::Registry now;
  auto& bytes = Declare<prometheus::Gauge>(now, "lossd_job_memory_bytes", "What a job holds.");
  auto& seconds =
      Declare<prometheus::Counter>(now, "lossd_job_seconds_total", "Of a job's calls and steps.");
  auto& clients = Declare<prometheus::Gauge>(now, "lossd_job_clients", "Those that hold a lease.");
  auto& suspended = Declare<prometheus::Gauge>(now, "lossd_jobs_suspended",
                                               "Jobs whose checkpoint could not be restored.")
                        .Add({});
  int named = 0;
  for (const JobUsage& job : jobs.Usage()) {
    // Prometheus gives every series a label "job" of its own.
    std::pair<std::string, std::string> who = {"lossd_job", "(loaded)"};
    if (!job.name.empty()) who.second = ++named <= kMostNamed ? job.name : "(other)";
    clients.Add({who}).Increment(static_cast<double>(job.clients.size()));
    if (!job.problem.empty()) suspended.Increment();
    for (const JobUsage::OnDevice& row : job.devices) {
      const auto hold = [&](const char* part, int64_t value) {
        bytes.Add({who, {"device", row.device}, {"part", part}})
            .Increment(static_cast<double>(value));
      };
      hold("weights", row.weight_bytes);
      hold("state", row.state_bytes);
      hold("gradients", row.gradient_bytes);
      seconds.Add({who, {"device", row.device}, {"stage", "queue"}}).Increment(row.queue_seconds);
      seconds.Add({who, {"device", row.device}, {"stage", "compute"}})
          .Increment(row.compute_seconds);
    }
  }
  return now.Collect();
}

}  // namespace

Metrics::Metrics(const Pools& pools, Jobs& jobs, const ReplyBuffers& replies)
    : pools_(pools),
      jobs_(jobs),
      replies_(replies),
      calls_(Declare<prometheus::Counter>(registry_, "lossd_calls_total",
                                          "Calls that reached a device.")),
      call_seconds_(
          Declare<prometheus::Histogram>(registry_, "lossd_call_seconds", "Their stages.")),
      requests_(Declare<prometheus::Counter>(registry_, "lossd_requests_total",
                                             "Requests that have ended.")),
      request_seconds_(
          Declare<prometheus::Histogram>(registry_, "lossd_request_seconds", "Their times.")),
      unauthenticated_(Declare<prometheus::Counter>(registry_, "lossd_unauthenticated_total",
                                                    "Requests without the token or a certificate.")
                           .Add({})),
      checkpoint_failures_(
          Declare<prometheus::Counter>(registry_, "lossd_checkpoint_failures_total",
                                       "Checkpoints on the timer that could not be saved.")
              .Add({})) {
  Declare<prometheus::Gauge>(registry_, "process_start_time_seconds", "Since the Unix epoch.")
      .Add({})
      .SetToCurrentTime();
}

void Metrics::Observe(const CallRecord& call) {
  prometheus::Labels labels = {{"op", call.op}, {"device", call.device}};
  Time(call_seconds_, labels, "receive", call.receiving);
  Time(call_seconds_, labels, "queue", call.queued);
  Time(call_seconds_, labels, "compute", call.computing);
  labels.insert({{"pool", call.pool}, {"reason", call.reason}});
  calls_.Add(labels).Increment();
}

void Metrics::ObserveRequest(const std::string& method, const std::string& reason, Seconds total,
                             Seconds sending) {
  requests_.Add({{"method", method}, {"reason", reason}}).Increment();
  Time(request_seconds_, {{"method", method}}, "total", total);
  Time(request_seconds_, {{"method", method}}, "send", sending);
}

std::string Metrics::Text() const {
  const prometheus::TextSerializer text;
  return text.Serialize(registry_.Collect()) + text.Serialize(ReadDevices(pools_, replies_)) +
         text.Serialize(ReadJobs(jobs_));
}

}  // namespace lossd::server
