// From the wire to the engine's requests. Checking is the engine's job. Inline tensors borrow the
// message's bytes.

#ifndef LOSSD_SERVER_RPC_DECODE_H_
#define LOSSD_SERVER_RPC_DECODE_H_

#include "lossd/v1/compute.pb.h"
#include "server/engine/contents.h"
#include "server/engine/optimizer_state.h"

namespace lossd::server {

// Half of what Protobuf can put in one message.
inline constexpr int64_t kMaxUnaryResultBytes = 1 << 30;

enum class Framing : uint8_t { kUnary, kStream };

ComputeRequest Decode(const v1::ComputeRequest& request, Framing framing);
InlineTensor Decode(const v1::Tensor& tensor, Framing framing);
Naming Decode(const v1::Naming& naming);
Placement Decode(const v1::Placement& placement);
CreateRequest Decode(const v1::CreateTensorRequest& request);
Part Decode(const v1::Overwrite& overwrite);
RowRange Decode(const v1::Rows& rows);
Ticket Decode(const v1::Ticket& ticket);
JoinRequest Decode(const v1::JoinGroupRequest& request);
Hyperparameters Decode(const v1::StepRequest& request);
LoadStateRequest Decode(const v1::LoadOptimizerStateRequest& request);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_DECODE_H_
