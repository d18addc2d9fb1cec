#ifndef LOSSD_SERVER_ENGINE_ADMISSION_H_
#define LOSSD_SERVER_ENGINE_ADMISSION_H_

#include <vector>

#include "server/engine/placement.h"

namespace lossd::server {

// Where a result goes in the client's region.
struct SharedResult {
  int64_t offset = 0;
  std::shared_ptr<std::byte> memory;
  Device* gpu = nullptr;  // Null for the host.
};

struct AdmittedCall : PlacedCall {
  std::vector<TensorMemory> inputs;  // For each argument: its shards, or a buffer at home.
  std::vector<BufferPtr> results;    // For each of the plan's, as is the next.
  std::vector<std::optional<SharedResult>> shared_results;
  std::vector<BufferPtr> workspaces;  // By site. The kernels' scratch follows the plan's own bytes.
};

// For a job that is not a call. It counts as one while the result lives.
Result<std::shared_ptr<void>> JoinQueue(Device& device, int limit);

// Of the tensors that go back to the client in messages.
int64_t ResultBytes(const std::vector<AdmittedCall>& calls);

// Refuses calls whose device has `limit` calls of other requests open.
Status CheckQueues(const std::vector<PlacedCall>& calls, int limit);

// Gives calls all the memory that they will use: inputs, results and workspace. Nothing is
// allocated unless every device's budget has room. Inline bytes are uploaded.
Result<std::vector<AdmittedCall>> Admit(std::vector<PlacedCall> placed,
                                        const ComputeRequest& request);

// What a call reads a resident from. It has no buffer if a copy must be made at home.
TensorMemory InputOf(const PlacedCall& call, const CheckedArgument& argument);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_ENGINE_ADMISSION_H_
