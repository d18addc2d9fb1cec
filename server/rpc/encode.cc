#include "server/rpc/encode.h"

#include <algorithm>

#include "common/macros.h"
#include "proto/convert.h"
#include "server/ops/registry.h"

namespace lossd::server {
namespace {

// A tensor of the response, and where its bytes are.
struct Slot {
  v1::Tensor* tensor;
  const TensorMemory& memory;
};

// In the order of the stream.
std::vector<Slot> EncodeWithoutBytes(const std::vector<CallResult>& results,
                                     v1::ComputeResponse& response) {
  std::vector<Slot> slots;
  const auto add = [&](const DeviceTensor& tensor, v1::Tensor* proto) {
    proto->set_dtype(ToProto(tensor.dtype));
    Assign(proto->mutable_shape(), tensor.shape);
    if (tensor.shared_offset) {
      proto->mutable_shared()->set_offset(*tensor.shared_offset);
    } else {
      slots.push_back({proto, tensor.memory});
    }
  };
  const auto add_named = [&](const DeviceTensor& tensor, v1::NamedTensor* proto) {
    proto->set_name(tensor.name);
    add(tensor, proto->mutable_tensor());
  };
  response.set_numerics_version(kernels::kNumericsVersion);
  for (const CallResult& result : results) {
    v1::CallResult& proto = *response.add_results();
    if (result.output) add(*result.output, proto.mutable_output());
    for (const DeviceTensor& gradient : result.gradients)
      add_named(gradient, proto.add_gradients());
    for (const DeviceTensor& extra : result.extras) add_named(extra, proto.add_extras());
    proto.set_device(result.device);
    Assign(proto.mutable_copied(), result.copied);
    proto.mutable_versions()->insert(result.versions.begin(), result.versions.end());
    if (result.kept) *proto.mutable_kept() = ToProto(*result.kept);
  }
  return slots;
}

void DescribeDevice(const Device& device, v1::DeviceInfo& info) {
  const MemoryBudget::Usage usage = device.memory().usage();
  info.set_name(device.name());
  info.set_description(device.Description());
  info.set_healthy(device.IsHealthy());
  info.set_memory_limit_bytes(usage.limit);
  info.set_memory_used_bytes(usage.used);
  info.set_memory_resident_bytes(usage.resident);
  info.set_active_calls(device.active_calls());
}

void DescribeOp(const Op& op, v1::OpInfo& info) {
  info.set_name(op.name);
  info.set_summary(op.summary);
  info.set_returns(op.returns);
  for (const Form& form : op.forms) {
    v1::FormInfo& form_info = *info.add_forms();
    for (const ArgumentSpec& spec : form) {
      v1::ArgumentInfo& argument = *form_info.add_arguments();
      argument.set_name(spec.name);
      argument.set_kind(spec.is_float ? "float" : "index");
      argument.set_dimensions(spec.dimensions);
      argument.set_optional(spec.optional);
      argument.set_differentiable(spec.differentiable);
    }
  }
  for (const OptionSpec& spec : op.options) {
    v1::OptionInfo& option = *info.add_options();
    const bool refused = spec.type == OptionSpec::Type::kRefused;
    option.set_name(spec.name);
    option.set_accepts(spec.Accepts());
    *option.mutable_default_value() = ToProto(spec.default_value);
    option.set_summary(refused ? "Refused: " + spec.summary : spec.summary);
  }
}

}  // namespace

Status CopyBytes(const TensorMemory& from, std::string& to) {
  to.reserve(from.size());
  return from.Read([&](ByteSpan piece) -> Status {
    to.append(reinterpret_cast<const char*>(piece.data()), piece.size());
    return Ok{};
  });
}

Status EncodeInline(const std::vector<CallResult>& results, v1::ComputeResponse& response) {
  for (const auto& [tensor, memory] : EncodeWithoutBytes(results, response))
    LOSSD_RETURN_IF_ERROR(CopyBytes(memory, *tensor->mutable_data()));
  return Ok{};
}

std::vector<BufferPtr> EncodeHeader(const std::vector<CallResult>& results,
                                    v1::ComputeResponse& header) {
  std::vector<BufferPtr> buffers;
  for (const auto& [tensor, memory] : EncodeWithoutBytes(results, header)) {
    tensor->set_streamed(true);
    buffers.insert(buffers.end(), memory.buffers.begin(), memory.buffers.end());
  }
  return buffers;
}

v1::DescribeResponse Describe(const Pools& pools) {
  v1::DescribeResponse response;
  response.set_version(LOSSD_VERSION);
  response.set_numerics_version(kernels::kNumericsVersion);
  for (const Device* device : pools.all().devices) DescribeDevice(*device, *response.add_devices());
  for (const Pool& pool : pools.pools()) {
    v1::PoolInfo& info = *response.add_pools();
    info.set_name(pool.name);
    Assign(info.mutable_devices(), NamesOf(pool.HealthyDevices()));
  }
  for (const std::string& name : pools.missing()) response.add_missing_devices(name);
  for (const Op& op : AllOps()) DescribeOp(op, *response.add_ops());
  return response;
}

}  // namespace lossd::server
