#ifndef LOSSD_SERVER_MONITOR_LOGS_H_
#define LOSSD_SERVER_MONITOR_LOGS_H_

#include <string>

#include "lossd/error.h"

namespace lossd::server {

// Sends its own logs, gRPC's and Protobuf's to standard error. `format` is "text" or "json";
// `level` is "debug", "info", "warning" or "error". Call it before any thread starts.
Status StartLogs(const std::string& format, const std::string& level);

// Any of the strings may hold any bytes: each is logged as one quoted value.
struct RequestRecord {
  std::string id;
  std::string method;
  std::string job;
  std::string peer;
  std::string reason;  // "OK" is logged only at "debug".
  std::string error;
  double seconds = 0;
};

void LogRequest(const RequestRecord& request);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_MONITOR_LOGS_H_
