#include "server/rpc/put.h"

#include <utility>

#include "common/macros.h"

namespace lossd::server {

Result<Put> Admit(const Engine& engine, const v1::PutTensorRequest& request, Framing framing) {
  const InlineTensor values = Decode(request.tensor(), framing);
  if (request.has_overwrite()) {
    const Part part = Decode(request.overwrite());
    LOSSD_ASSIGN_OR_RETURN(BufferPtr buffer, PrepareOverwrite(engine, part, values));
    return Put{buffer, [=](const Cancellation& cancellation, ResidentDone done) mutable {
                 Overwrite(engine, part, std::move(buffer), cancellation, std::move(done));
               }};
  }
  LOSSD_ASSIGN_OR_RETURN(NewTensor tensor, PreparePut(engine, Decode(request.naming()),
                                                      Decode(request.placement()), values));
  return Put{tensor.buffer, [=](const Cancellation&, ResidentDone done) mutable {
               done(Commit(engine, std::move(tensor)));
             }};
}

}  // namespace lossd::server
