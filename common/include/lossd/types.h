// Plain data that requests and responses are made of. proto/lossd/v1 documents each field.

#ifndef LOSSD_TYPES_H_
#define LOSSD_TYPES_H_

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "lossd/tensor.h"

namespace lossd {

// The value of an option. std::monostate asks for its default.
using Value = std::variant<std::monostate, bool, int64_t, double, std::string>;
using Options = std::map<std::string, Value, std::less<>>;

struct ResidentRef {
  std::string name;
  std::string incarnation;  // If set, another incarnation gives STATE_LOST.
  int64_t version = 0;      // If set, another version gives STALE_VERSION.
};

// The rows [start, stop) of a sharded resident.
struct ResidentShard {
  std::string device;
  int64_t start = 0;
  int64_t stop = 0;
};

// A tensor that stays on the server.
struct Resident {
  // A reference to this very tensor, and not to a later one of the same name.
  ResidentRef ref() const { return {name, incarnation, 0}; }

  std::string name;
  std::string incarnation;
  int64_t version = 0;
  DType dtype = {};
  Shape shape;
  std::vector<std::string> devices;
  std::string origin;
  bool leased = false;
  std::string group;
  std::string revision;
  bool read_only = false;
  int64_t state_bytes = 0;            // Of its optimizer state.
  std::vector<ResidentShard> shards;  // None, unless it is sharded.
};

// How the server fills a new tensor.
struct Initializer {
  std::string name =
      "zeros";  // Or ones, constant (value), uniform (low, high), normal (mean, std).
  Options options;
  uint64_t seed = 0;
};

struct Checkpoint {
  std::string name;
  std::string folder;
  int64_t size_bytes = 0;
};

// What a job holds on the server, and has used.
struct JobUsage {
  struct OnDevice {
    std::string device;
    int64_t weight_bytes = 0;
    int64_t state_bytes = 0;
    int64_t gradient_bytes = 0;
    double compute_seconds = 0;
    double queue_seconds = 0;
  };

  std::string name;  // Empty for the residents from the server's --load.
  int64_t residents = 0;
  std::vector<std::string> clients;
  std::vector<OnDevice> devices;
  std::string problem;  // Why it is suspended, if it is.
};

enum class OnMismatch : uint8_t { kError, kCopy };

}  // namespace lossd

#endif  // LOSSD_TYPES_H_
