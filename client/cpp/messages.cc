#include "client/cpp/messages.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "client/cpp/gpu_tensors.h"
#include "common/macros.h"
#include "common/text.h"

namespace lossd::client {
namespace {

Violation WrongSize(const std::string& name, const Tensor& tensor, size_t size) {
  const int64_t expected = ByteCount(tensor.dtype, tensor.shape);
  return {.reason = reason::kMalformedTensor,
          .arguments = {name},
          .message = absl::StrCat(Quote(name), " has ", size, " bytes, but a ",
                                  FormatType(tensor.dtype, tensor.shape), " has ", expected, "."),
          .expected = absl::StrCat(expected, " bytes"),
          .actual = absl::StrCat(size, " bytes"),
          .fix = "make its dtype and shape agree with its bytes."};
}

Status Encode(const std::string& name, const Argument& argument, CudaContext::Stream stream,
              std::vector<Outgoing>& outgoing, v1::Argument& proto) {
  proto.set_name(name);
  proto.set_device(argument.device);
  proto.set_origin(argument.origin);
  const auto* const tensor = std::get_if<Tensor>(&argument.value);
  if (tensor == nullptr) {
    *proto.mutable_resident() = ToProto(std::get<ResidentRef>(argument.value));
    return Ok{};
  }
  LOSSD_ASSIGN_OR_RETURN(const CudaContext* const gpu, GpuOf(name, *tensor));
  proto.mutable_tensor()->set_dtype(ToProto(tensor->dtype));
  Assign(proto.mutable_tensor()->mutable_shape(), tensor->shape);
  proto.mutable_tensor()->set_streamed(true);
  outgoing.push_back({name, tensor, gpu, stream});
  return Ok{};
}

Result<Tensor> Decode(const std::string& name, const v1::Tensor& proto, Arrivals& arrivals) {
  if (proto.has_shared()) {
    const std::shared_ptr<Region>& region = arrivals.region;
    Tensor tensor = {FromProto(proto.dtype()), ToVector(proto.shape()), {}, region};
    const int64_t size = ByteCount(tensor.dtype, tensor.shape);
    const int64_t offset = proto.shared().offset();
    if (region == nullptr || offset < 0 || offset > std::ssize(region->memory.bytes) - size)
      return WrongSize(name, tensor, 0);
    if (region->gpu == nullptr) {
      tensor.bytes = region->memory.bytes.subspan(offset, size);
    } else {
      tensor.gpu_address = region->memory.bytes.data() + offset;
    }
    return tensor;
  }
  LOSSD_ASSIGN_OR_RETURN(Tensor tensor,
                         Allocate(FromProto(proto.dtype()), ToVector(proto.shape()), arrivals));
  if (proto.streamed()) return tensor;
  const Bytes data = std::as_bytes(std::span(proto.data()));
  if (data.size() != tensor.bytes.size()) return WrongSize(name, tensor, data.size());
  std::copy(data.begin(), data.end(), arrivals.pending.back().begin());
  arrivals.pending.pop_back();
  return tensor;
}

Result<CallResult> Decode(const v1::CallResult& proto, Arrivals& arrivals) {
  CallResult result = {.device = proto.device(), .copied = ToVector(proto.copied())};
  if (proto.has_kept()) result.kept = FromProto(proto.kept());
  if (proto.has_output()) {
    LOSSD_ASSIGN_OR_RETURN(result.output, Decode("output", proto.output(), arrivals));
  }
  for (const v1::NamedTensor& named : proto.gradients()) {
    LOSSD_ASSIGN_OR_RETURN(result.gradients[named.name()],
                           Decode(named.name(), named.tensor(), arrivals));
  }
  for (const v1::NamedTensor& named : proto.extras()) {
    LOSSD_ASSIGN_OR_RETURN(result.extras[named.name()],
                           Decode(named.name(), named.tensor(), arrivals));
  }
  return result;
}

OpInfo Decode(const v1::OpInfo& proto) {
  OpInfo op = {.name = proto.name(), .summary = proto.summary(), .returns = proto.returns()};
  for (const v1::FormInfo& form : proto.forms()) {
    std::vector<ArgumentInfo>& arguments = op.forms.emplace_back();
    for (const v1::ArgumentInfo& argument : form.arguments()) {
      arguments.push_back({argument.name(), argument.kind(), argument.dimensions(),
                           argument.optional(), argument.differentiable()});
    }
  }
  for (const v1::OptionInfo& option : proto.options()) {
    op.options.push_back(
        {option.name(), option.accepts(), FromProto(option.default_value()), option.summary()});
  }
  return op;
}

}  // namespace

Status CheckSize(const std::string& name, const Tensor& tensor) {
  if (std::ssize(tensor.bytes) == ByteCount(tensor.dtype, tensor.shape)) return Ok{};
  return WrongSize(name, tensor, tensor.bytes.size());
}

v1::Naming Encode(const ResidentName& name, Lease& lease) {
  v1::Naming naming;
  naming.set_name(name.name);
  if (name.name.empty()) naming.set_lease(lease.Id());
  naming.set_replace(name.replace);
  naming.set_origin(name.origin);
  return naming;
}

Status Encode(const std::string& name, const Tensor& tensor, std::vector<Bytes>* streamed,
              v1::Tensor& proto) {
  proto.set_dtype(ToProto(tensor.dtype));
  Assign(proto.mutable_shape(), tensor.shape);
  if (streamed == nullptr) {
    proto.mutable_data()->assign(reinterpret_cast<const char*>(tensor.bytes.data()),
                                 tensor.bytes.size());
    return Ok{};
  }
  LOSSD_RETURN_IF_ERROR(CheckSize(name, tensor));
  proto.set_streamed(true);
  streamed->push_back(tensor.bytes);
  return Ok{};
}

Status Encode(const Call& call, Lease& lease, std::vector<Outgoing>& outgoing, v1::Call& proto) {
  proto.set_op(call.op);
  for (const Argument& argument : call.arguments) {
    LOSSD_RETURN_IF_ERROR(
        Encode(argument.name, argument, call.cuda_stream, outgoing, *proto.add_arguments()));
  }
  if (call.grad_output) {
    LOSSD_RETURN_IF_ERROR(Encode("grad_output", *call.grad_output, call.cuda_stream, outgoing,
                                 *proto.mutable_grad_output()));
  }
  *proto.mutable_options() = ToProto(call.options);
  Assign(proto.mutable_wrt(), call.wrt);
  proto.set_device(call.device);
  if (call.on_mismatch == OnMismatch::kCopy) proto.set_on_mismatch(v1::ON_MISMATCH_COPY);
  if (call.keep) *proto.mutable_keep() = Encode(*call.keep, lease);
  proto.set_gradients_only(call.gradients_only);
  return Ok{};
}

Result<Tensor> Allocate(DType dtype, Shape shape, Arrivals& arrivals) {
  const int64_t size = ByteCount(dtype, shape);
  const std::shared_ptr<void> memory = arrivals.allocator.Allocate(size);
  if (memory == nullptr) {
    return Violation{.reason = reason::kOutOfMemory,
                     .message = "this process has no room for a " + FormatType(dtype, shape) + ".",
                     .fix = "ask for less at once."};
  }
  arrivals.pending.emplace_back(static_cast<std::byte*>(memory.get()), size);
  return Tensor{dtype, std::move(shape), arrivals.pending.back(), memory};
}

Result<std::vector<CallResult>> Decode(const v1::ComputeResponse& response, Arrivals& arrivals) {
  std::vector<CallResult> results;
  for (const v1::CallResult& proto : response.results()) {
    LOSSD_ASSIGN_OR_RETURN(results.emplace_back(), Decode(proto, arrivals));
    results.back().numerics_version = response.numerics_version();
  }
  return results;
}

ServerInfo Decode(const v1::DescribeResponse& response) {
  ServerInfo info = {.version = response.version(),
                     .numerics_version = response.numerics_version(),
                     .missing_devices = ToVector(response.missing_devices())};
  for (const v1::DeviceInfo& device : response.devices()) {
    info.devices.push_back({device.name(), device.description(), device.healthy(),
                            device.memory_limit_bytes(), device.memory_used_bytes(),
                            device.memory_resident_bytes(), device.active_calls()});
  }
  for (const v1::PoolInfo& pool : response.pools()) {
    info.pools.push_back({pool.name(), ToVector(pool.devices())});
  }
  for (const v1::OpInfo& op : response.ops()) info.ops.push_back(Decode(op));
  return info;
}

}  // namespace lossd::client
