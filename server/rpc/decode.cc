#include "server/rpc/decode.h"

#include <algorithm>

#include "proto/convert.h"

namespace lossd::server {
namespace {

Argument Decode(const v1::Argument& proto, Framing framing) {
  Argument argument = {.name = proto.name(), .device = proto.device(), .origin = proto.origin()};
  if (proto.has_tensor()) argument.source = server::Decode(proto.tensor(), framing);
  if (proto.has_resident()) argument.source = FromProto(proto.resident());
  return argument;
}

Call Decode(const v1::Call& proto, Framing framing) {
  const bool copy = proto.on_mismatch() == v1::ON_MISMATCH_COPY;
  Call call = {.op = proto.op(),
               .options = FromProto(proto.options()),
               .wrt = ToVector(proto.wrt()),
               .device = proto.device(),
               .on_mismatch = copy ? OnMismatch::kCopy : OnMismatch::kError,
               .gradients_only = proto.gradients_only(),
               .accumulate = ToVector(proto.accumulate())};
  for (const v1::Argument& argument : proto.arguments()) {
    call.arguments.push_back(Decode(argument, framing));
  }
  if (proto.has_grad_output()) call.grad_output = Decode(proto.grad_output(), framing);
  if (proto.has_keep()) call.keep = server::Decode(proto.keep());
  return call;
}

}  // namespace

ComputeRequest Decode(const v1::ComputeRequest& request, Framing framing) {
  ComputeRequest decoded = {.pool = request.pool(), .default_device = request.default_device()};
  if (framing == Framing::kUnary) decoded.max_result_bytes = kMaxUnaryResultBytes;
  if (request.max_result_bytes() > 0) {
    decoded.max_result_bytes = std::min(decoded.max_result_bytes, request.max_result_bytes());
  }
  if (request.has_ticket()) decoded.ticket = Decode(request.ticket());
  for (const v1::Call& call : request.calls()) decoded.calls.push_back(Decode(call, framing));
  return decoded;
}

InlineTensor Decode(const v1::Tensor& tensor, Framing framing) {
  return {.dtype = FromProto(tensor.dtype()),
          .shape = ToVector(tensor.shape()),
          .bytes = std::as_bytes(std::span(tensor.data())),
          .streamed = tensor.streamed() && framing == Framing::kStream};
}

Naming Decode(const v1::Naming& naming) {
  return {naming.name(), naming.lease(), naming.replace(), naming.origin()};
}

Placement Decode(const v1::Placement& placement) {
  return {placement.device(), placement.default_device(), placement.pool(), placement.sharded()};
}

CreateRequest Decode(const v1::CreateTensorRequest& request) {
  return {.naming = Decode(request.naming()),
          .placement = Decode(request.placement()),
          .dtype = FromProto(request.dtype()),
          .shape = ToVector(request.shape()),
          .initializer = {request.init(), FromProto(request.options()), request.seed()}};
}

Part Decode(const v1::Overwrite& overwrite) {
  return {FromProto(overwrite.resident()), overwrite.state()};
}

RowRange Decode(const v1::Rows& rows) {
  const bool is_range = 0 <= rows.start() && rows.start() <= rows.stop();
  return {rows.start(), is_range ? rows.stop() - rows.start() : -1};
}

Ticket Decode(const v1::Ticket& ticket) {
  return {ticket.group(), ticket.step(), ticket.rank(), ticket.epoch(), ticket.sequence()};
}

JoinRequest Decode(const v1::JoinGroupRequest& request) {
  JoinRequest join = {.optimizer = request.optimizer(),
                      .seat = {.rank = request.rank(),
                               .ranks = request.ranks(),
                               .lease = request.lease(),
                               .keep_gradients = request.keep_gradients()},
                      .take = request.take()};
  if (request.rest() == v1::REST_AS_ZEROS) join.seat.rest = Rest::kAsZeros;
  if (request.rest() == v1::REST_UNCOUNTED) join.seat.rest = Rest::kUncounted;
  for (const v1::ResidentRef& ref : request.parameters()) join.parameters.push_back(FromProto(ref));
  return join;
}

Hyperparameters Decode(const v1::StepRequest& request) {
  Hyperparameters decoded = {.options = FromProto(request.options()),
                             .only_overrides = request.only_overrides()};
  for (const auto& [name, own] : request.overrides())
    decoded.overrides[name] = {FromProto(own.options()), own.dense(), own.zeros_if_none(),
                               own.with_norm()};
  return decoded;
}

LoadStateRequest Decode(const v1::LoadOptimizerStateRequest& request) {
  LoadStateRequest decoded = {.group = request.group(), .lease = request.lease()};
  if (request.has_recorded_steps()) decoded.recorded_steps = request.recorded_steps();
  for (const v1::NewState& proto : request.states()) {
    NewState state = {.parameter = FromProto(proto.parameter()),
                      .steps = proto.steps(),
                      .keep = ToVector(proto.keep()),
                      .set_aside = ToVector(proto.set_aside())};
    for (const auto& [name, source] : proto.tensors()) state.tensors[name] = FromProto(source);
    decoded.states.push_back(std::move(state));
  }
  return decoded;
}

}  // namespace lossd::server
