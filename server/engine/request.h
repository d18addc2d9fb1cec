// Requests and responses, apart from any wire format. proto/lossd/v1 documents the fields.

#ifndef LOSSD_SERVER_ENGINE_REQUEST_H_
#define LOSSD_SERVER_ENGINE_REQUEST_H_

#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "lossd/types.h"
#include "server/devices/pools.h"
#include "server/jobs/jobs.h"

namespace lossd::server {

// A call that has left a device's queue.
struct CallRecord {
  std::string op;
  std::string device;
  std::string pool;
  std::string reason;  // "OK" if it succeeded.
  Seconds receiving;   // From the request's arrival, until its last byte was on the device.
  Seconds queued;
  Seconds computing;
};

class CallObserver {
 public:
  virtual ~CallObserver() = default;
  // On any thread.
  virtual void Observe(const CallRecord& call) = 0;
};

inline constexpr int kDefaultMaxQueuedCalls = 1024;

// What a request is served from.
struct Engine {
  Store& store() const { return job->store(); }
  Trainer& trainer() const { return job->trainer(); }
  Claimant NewClaimant() const { return Claimant::New(&store()); }

  const Pools& pools;
  JobPtr job;
  int max_queued_calls = kDefaultMaxQueuedCalls;  // For each device.
  CallObserver* observer = nullptr;
};

// Memory that a client can change at any moment.
struct SharedRegion {
  std::span<std::byte> bytes;
  std::shared_ptr<void> owner;
  Device* gpu = nullptr;  // If set, `bytes` are in its memory, which the host must not touch.
};

// Nothing in it has been checked; not even `dtype` need be a type.
struct InlineTensor {
  DType dtype = {};
  Shape shape;
  ByteSpan bytes;  // Needed only until the request is admitted, unless they are shared.
  bool streamed = false;
  std::shared_ptr<void> shared;  // If `bytes` are in a SharedRegion, these are its owner
  Device* gpu = nullptr;         // and its GPU.
};

struct Argument {
  std::string name;
  std::variant<std::monostate, InlineTensor, ResidentRef> source;
  std::string device;
  std::string origin;
};

struct Call {
  std::string op;
  std::vector<Argument> arguments;
  Options options;
  std::vector<std::string> wrt;
  std::optional<Argument> grad_output;
  std::string device;
  OnMismatch on_mismatch = OnMismatch::kError;
  std::optional<Naming> keep;
  bool gradients_only = false;
  std::vector<std::string> accumulate;
};

struct ComputeRequest {
  std::vector<Call> calls;
  std::string pool;
  std::string default_device;
  int64_t max_result_bytes = kTooLarge;
  std::optional<Ticket> ticket;
  SharedRegion result_region;
};

struct Placement {
  std::string device;
  std::string default_device;
  std::string pool;
  bool sharded = false;
};

struct DeviceTensor {
  std::string name;
  DType dtype = {};
  Shape shape;
  TensorMemory memory;
  std::optional<int64_t> shared_offset;  // If its bytes are in the result region.
};

struct CallResult {
  std::optional<DeviceTensor> output;
  std::vector<DeviceTensor> gradients;
  std::vector<DeviceTensor> extras;
  std::string device;
  std::vector<std::string> copied;
  std::optional<Resident> kept;
  std::map<std::string, int64_t> versions;
};

// Memory that waits for an argument's streamed bytes.
struct Upload {
  std::string argument;
  TensorMemory memory;
};

inline constexpr size_t kMaxCalls = 1024;
inline constexpr size_t kMaxListLength = 32;  // Of each of a call's lists.

}  // namespace lossd::server

#endif  // LOSSD_SERVER_ENGINE_REQUEST_H_
