#include "server/monitor/http_port.h"

#include <civetweb.h>

#include <array>

#include "absl/strings/str_cat.h"
#include "common/text.h"

namespace lossd::server {
namespace {

int Reply(mg_connection* connection, int status, const std::string& body) {
  const std::string head = absl::StrCat(
      "HTTP/1.1 ", status, " ", mg_get_response_code_text(connection, status),
      "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: ", body.size(),
      "\r\nConnection: close\r\n\r\n");
  const bool is_head = std::string_view(mg_get_request_info(connection)->request_method) == "HEAD";
  const std::string whole = is_head ? head : head + body;
  mg_write(connection, whole.data(), whole.size());
  return status;
}

// The library would take a lone port for every address, and more than one after commas.
bool IsOneAddress(const std::string& address) {
  const size_t colon = address.rfind(':');
  return colon != std::string::npos && colon > 0 &&
         address.find_first_not_of("0123456789abcdefABCDEF.:[]") == std::string::npos;
}

}  // namespace

Result<std::unique_ptr<HttpPort>> HttpPort::Start(const std::string& address,
                                                  const Metrics& metrics) {
  std::unique_ptr<HttpPort> port(new HttpPort(metrics));
  // It answers every request, so the library never serves a file.
  const mg_callbacks callbacks = {.begin_request = Answer};
  std::array<const char*, 7> options = {"listening_ports",    address.c_str(), "num_threads", "32",
                                        "request_timeout_ms", "500",           nullptr};
  mg_init_library(0);
  if (IsOneAddress(address)) port->context_ = mg_start(&callbacks, port.get(), options.data());
  mg_server_port bound = {};
  if (port->context_ == nullptr || mg_get_server_ports(port->context_, 1, &bound) != 1) {
    return Violation{
        .reason = reason::kInvalidOption,
        .arguments = {"--http_listen"},
        .message = "cannot listen on " + Quote(address) + ".",
        .fix = "give --http_listen a free port and an address in numbers, as in 127.0.0.1:9090."};
  }
  port->address_ = absl::StrCat(address.substr(0, address.rfind(':') + 1), bound.port);
  return port;
}

HttpPort::~HttpPort() {
  if (context_ != nullptr) mg_stop(context_);
  mg_exit_library();
}

int HttpPort::Answer(mg_connection* connection) {
  const mg_request_info& request = *mg_get_request_info(connection);
  const auto& port = *static_cast<const HttpPort*>(request.user_data);
  const std::string_view path = request.local_uri != nullptr ? request.local_uri : "";
  if (path == "/metrics") return Reply(connection, 200, port.metrics_.Text());
  if (path == "/healthz") return Reply(connection, 200, "alive\n");
  if (path != "/readyz")
    return Reply(connection, 404, "There are /metrics, /healthz and /readyz.\n");
  return port.ready_ ? Reply(connection, 200, "ready\n") : Reply(connection, 503, "not ready\n");
}

}  // namespace lossd::server
