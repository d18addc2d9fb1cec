#include "server/monitor/http_port.h"

#define CPPHTTPLIB_LISTEN_BACKLOG 128
#include <httplib.h>

#include "absl/strings/str_cat.h"
#include "common/address.h"
#include "common/descriptor.h"
#include "common/text.h"

namespace lossd::server {
namespace {

// Together they bound the file descriptors that it takes. Further connections are closed.
constexpr int kMostThreads = 32;
constexpr int kMostWaiting = 32;

// One request for each connection, within a second. The library limits only each read, so a client
// that trickled could keep a thread, and the process from ending.
class ImpatientServer final : public httplib::Server {
  bool process_and_close_socket(socket_t socket) override {
    const Descriptor connection(socket);
    httplib::detail::SocketStream stream(socket, 1, 0, 1, 0, /*max_timeout_msec=*/1000,
                                         std::chrono::steady_clock::now());
    bool closed = false;
    return process_request(stream, "", 0, "", 0, /*close_connection=*/true, closed, nullptr);
  }
};

// Returns the port, or a negative number.
int Bind(httplib::Server& server, const std::string& address) {
  const std::optional<HostAndPort> parts = SplitAddress(address);
  if (!parts) return -1;
  if (parts->port == 0) return server.bind_to_any_port(parts->host, AI_NUMERICHOST);
  return server.bind_to_port(parts->host, parts->port, AI_NUMERICHOST) ? parts->port : -1;
}

}  // namespace

Result<std::unique_ptr<HttpPort>> HttpPort::Start(const std::string& address,
                                                  const Metrics& metrics) {
  std::unique_ptr<HttpPort> port(new HttpPort(metrics));
  httplib::Server& server = *port->server_;
  const int number = Bind(server, address);
  if (number < 0) {
    return Violation{
        .reason = reason::kInvalidOption,
        .arguments = {"--http_listen"},
        .message = "cannot listen on " + Quote(address) + ".",
        .fix = "give --http_listen a free port and an address in numbers, as in 127.0.0.1:9090."};
  }
  port->address_ = absl::StrCat(address.substr(0, address.rfind(':') + 1), number);
  port->listener_ = std::jthread([&server] { server.listen_after_bind(); });
  server.wait_until_ready();
  return port;
}

HttpPort::HttpPort(const Metrics& metrics)
    : metrics_(metrics), server_(std::make_unique<ImpatientServer>()) {
  server_->new_task_queue = [] { return new httplib::ThreadPool(1, kMostThreads, kMostWaiting); };
  // In place of SO_REUSEPORT, with which a second server would share the port in silence.
  server_->set_socket_options(
      [](socket_t socket) { httplib::set_socket_opt(socket, SOL_SOCKET, SO_REUSEADDR, 1); });
  // It answers before any body is read.
  server_->set_pre_routing_handler([this](const httplib::Request& request, httplib::Response& out) {
    const auto [status, body] = Answer(request.path);
    out.status = status;
    out.set_content(body, "text/plain; version=0.0.4; charset=utf-8");
    return httplib::Server::HandlerResponse::Handled;
  });
}

HttpPort::~HttpPort() { server_->stop(); }

HttpPort::Reply HttpPort::Answer(const std::string& path) const {
  if (path == "/metrics") return {200, metrics_.Text()};
  if (path == "/healthz") return {200, "alive\n"};
  if (path != "/readyz") return {404, "There are /metrics, /healthz and /readyz.\n"};
  return ready_ ? Reply{200, "ready\n"} : Reply{503, "not ready\n"};
}

}  // namespace lossd::server
