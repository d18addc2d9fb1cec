#include "server/rpc/put.h"

#include <utility>

#include "common/macros.h"

namespace lossd::server {

Result<Put> Admit(const Engine& engine, const v1::PutTensorRequest& request, Framing framing) {
  const InlineTensor values = Decode(request.tensor(), framing);
  if (request.has_overwrite()) {
    const Part part = Decode(request.overwrite());
    LOSSD_ASSIGN_OR_RETURN(TensorMemory memory, PrepareOverwrite(engine, part, values));
    const DType dtype = values.dtype;
    return Put{memory, [=](const Cancellation& cancellation, ResidentDone done) mutable {
                 Overwrite(engine, part, dtype, std::move(memory), cancellation, std::move(done));
               }};
  }
  LOSSD_ASSIGN_OR_RETURN(NewTensor tensor, PreparePut(engine, Decode(request.naming()),
                                                      Decode(request.placement()), values));
  return Put{tensor.values, [=](const Cancellation&, ResidentDone done) mutable {
               done(Commit(engine, std::move(tensor)));
             }};
}

}  // namespace lossd::server
