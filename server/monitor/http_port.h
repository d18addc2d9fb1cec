#ifndef LOSSD_SERVER_MONITOR_HTTP_PORT_H_
#define LOSSD_SERVER_MONITOR_HTTP_PORT_H_

#include <atomic>
#include <memory>
#include <thread>

#include "server/monitor/metrics.h"

namespace httplib {
class Server;
}

namespace lossd::server {

// Serves /metrics, /healthz and /readyz over plain HTTP, since Kubernetes' probes have no TLS.
class HttpPort {
 public:
  // `address` is a numeric HOST:PORT, where port 0 picks a free one. It starts as not ready.
  static Result<std::unique_ptr<HttpPort>> Start(const std::string& address,
                                                 const Metrics& metrics);
  HttpPort(const HttpPort&) = delete;
  HttpPort& operator=(const HttpPort&) = delete;
  ~HttpPort();

  // With the real port.
  const std::string& address() const { return address_; }
  void SetReady(bool ready) { ready_ = ready; }

 private:
  struct Reply {
    int status = 0;
    std::string body;
  };

  explicit HttpPort(const Metrics& metrics);

  Reply Answer(const std::string& path) const;

  const Metrics& metrics_;
  std::atomic<bool> ready_ = false;
  std::string address_;
  const std::unique_ptr<httplib::Server> server_;
  std::jthread listener_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_MONITOR_HTTP_PORT_H_
