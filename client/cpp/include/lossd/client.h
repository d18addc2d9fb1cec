// The C++ client. Nothing here throws for a failed request: each returns a Result. A failure of the
// connection has gRPC's code as its reason, such as "UNAVAILABLE".

#ifndef LOSSD_CLIENT_H_
#define LOSSD_CLIENT_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "lossd/error.h"
#include "lossd/server_info.h"
#include "lossd/tensor.h"
#include "lossd/types.h"

namespace lossd {

struct Argument {
  std::string name;
  std::variant<Tensor, ResidentRef> value;
  std::string device;  // Places the argument. A Tensor without a device follows the call.
  std::string origin;  // Free text that errors quote.
};

// What a new resident is called. With no name it is leased: freed when its Client closes or dies.
struct ResidentName {
  std::string name;
  bool replace = false;  // Take the name from a tensor that has it.
  std::string origin;    // Free text that errors quote.
};

struct Call {
  std::string op;
  std::vector<Argument> arguments;
  Options options;
  std::vector<std::string> wrt;         // The arguments whose gradients are wanted.
  std::optional<Argument> grad_output;  // Needs no name. The default is ones.
  std::string device;
  OnMismatch on_mismatch = OnMismatch::kError;
  std::optional<ResidentName> keep;  // The output stays on the server.
  bool gradients_only = false;       // Return no output and no extras.
  // The cudaStream_t whose work so far writes the arguments that are on a GPU.
  void* cuda_stream = nullptr;
  // The number of a GPU in this process. Every result is then there, at its `gpu_address`, and is
  // ready for any stream.
  std::optional<int> results_on;
};

struct CallResult {
  std::optional<Tensor> output;  // Unset with `keep` or `gradients_only`.
  std::map<std::string, Tensor> gradients;
  std::map<std::string, Tensor> extras;
  std::string device;
  std::vector<std::string> copied;  // The arguments that OnMismatch::kCopy copied.
  std::optional<Resident> kept;
  int numerics_version = 0;
};

// How far a streamed transfer has come.
struct Progress {
  bool sending = false;
  int64_t done_bytes = 0;
  int64_t total_bytes = 0;
};

// In PEM, not as paths.
struct Tls {
  std::string ca;    // If empty, the public authorities are trusted.
  std::string cert;  // These two are for a server that asks for a client's certificate.
  std::string key;
  std::string server_name;  // That the server's certificate must have, if not the address's.
};

struct ClientOptions {
  std::string pool;  // Pins every request.
  std::string default_device;
  std::string token;                                 // Sent as a bearer token.
  std::optional<std::chrono::milliseconds> timeout;  // For each request, with its retries.
  std::function<void(const Progress&)> on_progress;  // Runs on the thread that made the request.
  std::optional<Tls> tls;
  // Takes turns among the servers that the address resolves to, and refuses to change any one's
  // state.
  bool balance = false;
  // Whose residents and checkpoints it uses. By default that of LOSSD_JOB, else "default".
  std::optional<std::string> job;
};

// Thread-safe. Requests block, and choose between the unary and the streamed RPCs by themselves.
// One is sent again until its timeout while the server is overloaded, and a few times if it was
// lost and that is safe.
class Client {
 public:
  // `address` is HOST:PORT, unix:PATH, or a list of IP:PORT with commas between, which implies
  // `balance`. The connection is made at the first request.
  explicit Client(const std::string& address, ClientOptions options = {});
  Client(Client&&) noexcept;
  Client& operator=(Client&&) noexcept;
  ~Client();

  Result<ServerInfo> Describe();

  Result<CallResult> Compute(const Call& call);
  // Independent calls in one request, which succeeds or fails whole.
  Result<std::vector<CallResult>> ComputeAll(const std::vector<Call>& calls);

  // With no `device`, the tensor goes to the default device, else to the one with most room. If it
  // is `sharded`, or fits on none, its rows are cut over the pool's devices. One on a GPU is read
  // after the work on the default stream.
  Result<Resident> Put(const ResidentName& name, const Tensor& tensor,
                       const std::string& device = "", bool sharded = false);
  Result<Resident> Create(const ResidentName& name, DType dtype, const Shape& shape,
                          const Initializer& initializer = {}, const std::string& device = "",
                          bool sharded = false);

  // Get describes a resident; Read fetches its bytes.
  Result<Resident> Get(const ResidentRef& ref);
  Result<Tensor> Read(const ResidentRef& ref);

  Result<Resident> Move(const ResidentRef& ref, const std::string& device);
  // With no `pool`, both go over the client's pool, else "default".
  Result<Resident> Replicate(const ResidentRef& ref, const std::string& pool = "");
  Result<Resident> Shard(const ResidentRef& ref, const std::string& pool = "");
  Result<std::vector<Resident>> List(const std::string& prefix = "");
  Status Delete(const ResidentRef& ref);

  // The server needs a --data_dir. With no name, the first saves "auto" and the second restores the
  // newest. A checkpoint's folder may stand for its name. Without `force`, what another client is
  // training is not replaced.
  Result<Checkpoint> SaveCheckpoint(const std::string& name = "");
  Result<Checkpoint> RestoreCheckpoint(const std::string& name = "", bool force = false);
  Result<std::vector<Checkpoint>> ListCheckpoints();
  Status DeleteCheckpoint(const std::string& name);

  // All of the server's.
  Result<std::vector<JobUsage>> ListJobs();
  // Frees a job's residents and state. Without `force`, only if no client is training them.
  Status DeleteJob(const std::string& name, bool force = false);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lossd

#endif  // LOSSD_CLIENT_H_
