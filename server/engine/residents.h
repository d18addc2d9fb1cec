// The requests that make and move residents. None changes the store unless it succeeds whole.

#ifndef LOSSD_SERVER_ENGINE_RESIDENTS_H_
#define LOSSD_SERVER_ENGINE_RESIDENTS_H_

#include <string>

#include "server/engine/task.h"
#include "server/store/memory_errors.h"

namespace lossd::server {

// A refusal names the resident and the part, and blames the argument `blamed`.
Result<TensorMemory> AllocatePart(const Layout& layout, DType dtype, const Shape& shape,
                                  const Resident& resident, MemoryPart part,
                                  const std::string& blamed);

// Checks, places and admits a new tensor, and uploads its inline bytes. If it is streamed, the
// caller fills its memory before Commit.
Result<NewTensor> PreparePut(const Engine& engine, const Naming& naming, const Placement& placement,
                             const InlineTensor& tensor);
Result<Resident> Commit(const Engine& engine, NewTensor tensor);

using ResidentDone = Done<Resident>;

// A tensor in another layout. It shares the buffers that are in place, and adds `fills` for the
// rest.
Result<TensorMemory> Rearrange(const TensorMemory& from, const Layout& to, DType dtype,
                               const Shape& shape, const Resident& resident, MemoryPart part,
                               std::vector<Fill>& fills);

struct CreateRequest {
  Naming naming;
  Placement placement;
  DType dtype = {};
  Shape shape;
  Initializer initializer;
};

void Create(const Engine& engine, const CreateRequest& request, const Cancellation& cancellation,
            ResidentDone done);

// `to` must name a device, or ask for shards.
void Move(const Engine& engine, const ResidentRef& ref, const Placement& to,
          const Cancellation& cancellation, ResidentDone done);
void Replicate(const Engine& engine, const ResidentRef& ref, const std::string& pool,
               const Cancellation& cancellation, ResidentDone done);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_ENGINE_RESIDENTS_H_
