#include "server/monitor/logs.h"

#include <poll.h>
#include <spdlog/sinks/base_sink.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <climits>
#include <mutex>
#include <nlohmann/json.hpp>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/framework/options.h"

namespace lossd::server {
namespace {

using Json = nlohmann::ordered_json;

// Its messages are JSON objects of fields.
constexpr char kRequestLogger[] = "request";

// In ASCII, so that nothing in it can pass for a line's end or a terminal's command.
std::string Dump(const Json& value) {
  return value.dump(-1, ' ', true, Json::error_handler_t::replace);
}

class Formatter final : public spdlog::formatter {
 public:
  explicit Formatter(bool is_json) : is_json_(is_json) {}

  void format(const spdlog::details::log_msg& record, spdlog::memory_buf_t& out) override {
    const std::string time = absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::FromChrono(record.time),
                                              absl::UTCTimeZone());
    const std::string level = spdlog::level::to_string_view(record.level).data();
    std::string message(record.payload.begin(), record.payload.end());
    Json fields = Json::object();
    if (record.logger_name == kRequestLogger)
      fields = Json::parse(std::exchange(message, "request"));
    std::string line = absl::StrCat(time, " ", level, " ", message);
    if (is_json_) {
      Json whole = {{"time", time}, {"level", level}, {"message", message}};
      whole.update(fields);
      line = Dump(whole);
    } else {
      for (const auto& [key, value] : fields.items())
        absl::StrAppend(&line, " ", key, "=", Dump(value));
    }
    line += '\n';
    out.append(line.data(), line.data() + line.size());
  }

  std::unique_ptr<formatter> clone() const override {
    return std::make_unique<Formatter>(is_json_);
  }

 private:
  const bool is_json_;
};

// Standard error. A reader that has stopped, as a pager does, costs lines and not a checkpoint.
class ImpatientSink final : public spdlog::sinks::base_sink<std::mutex> {
  void sink_it_(const spdlog::details::log_msg& record) override {
    constexpr int kPatienceMilliseconds = 2000;
    spdlog::memory_buf_t line;
    formatter_->format(record, line);
    for (std::string_view rest(line.data(), line.size()); !rest.empty();) {
      pollfd output = {STDERR_FILENO, POLLOUT};
      is_stuck_ = poll(&output, 1, is_stuck_ ? 0 : kPatienceMilliseconds) == 0;
      const ssize_t written =
          is_stuck_ ? -1
                    : write(STDERR_FILENO, rest.data(), std::min<size_t>(rest.size(), PIPE_BUF));
      if (written < 0) return;
      rest.remove_prefix(written);
    }
  }

  void flush_() override {}

  bool is_stuck_ = false;
};

// gRPC and Protobuf log through Abseil, and may quote what a client sent.
class LibrarySink final : public absl::LogSink {
 public:
  void Send(const absl::LogEntry& entry) override {
    const bool is_error = entry.log_severity() >= absl::LogSeverity::kError;
    spdlog::log(is_error ? spdlog::level::warn : spdlog::level::debug, "{}: {}",
                entry.source_basename(), Dump(entry.text_message()));
  }
};

}  // namespace

Status StartLogs(const std::string& format, const std::string& level) {
  const auto logger = spdlog::create<ImpatientSink>("lossd");
  spdlog::set_default_logger(logger);
  spdlog::register_logger(logger->clone(kRequestLogger));
  spdlog::set_formatter(std::make_unique<Formatter>(format == "json"));
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::AddLogSink(new LibrarySink);  // Never freed, since gRPC's threads outlive main.
  const auto check = [](const char* flag, const std::string& value,
                        const std::vector<std::string>& known) -> Status {
    if (std::ranges::find(known, value) != known.end()) return Ok{};
    return BadOption(flag, Quote(value), JoinQuoted(known, "or"), SuggestName(value, known));
  };
  LOSSD_RETURN_IF_ERROR(check("--log_format", format, {"text", "json"}));
  LOSSD_RETURN_IF_ERROR(check("--log_level", level, {"debug", "info", "warning", "error"}));
  spdlog::set_level(spdlog::level::from_str(level));
  return Ok{};
}

void LogRequest(const RequestRecord& request) {
  const auto level = request.reason == "OK" ? spdlog::level::debug : spdlog::level::info;
  if (!spdlog::should_log(level)) return;
  const std::shared_ptr<spdlog::logger> logger = spdlog::get(kRequestLogger);
  if (logger == nullptr) return;
  Json fields = {{"request_id", request.id}, {"method", request.method},
                 {"job", request.job},       {"peer", request.peer},
                 {"reason", request.reason}, {"seconds", request.seconds}};
  if (!request.error.empty()) fields["error"] = request.error;
  logger->log(level, "{}", Dump(fields));
}

}  // namespace lossd::server
