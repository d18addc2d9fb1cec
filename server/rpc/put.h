// What the unary and the streamed put share.

#ifndef LOSSD_SERVER_RPC_PUT_H_
#define LOSSD_SERVER_RPC_PUT_H_

#include "server/rpc/decode.h"

namespace lossd::server {

// An admitted put: the memory for its bytes, and what to do once they are there.
struct Put {
  TensorMemory memory;
  absl::AnyInvocable<void(const Cancellation&, ResidentDone)> commit;
};

Result<Put> Admit(const Engine& engine, const v1::PutTensorRequest& request, Framing framing);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_PUT_H_
