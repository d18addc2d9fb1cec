#include "server/rpc/regions.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "server/engine/tensor_checks.h"
#include "server/framework/program.h"

namespace lossd::server {

void Regions::Add(const std::string& key, SharedRegion region) {
  const std::lock_guard lock(mutex_);
  regions_[key] = std::move(region);
}

void Regions::Remove(const std::string& key) {
  std::unique_lock lock(mutex_);
  const auto removed = regions_.extract(key);
  lock.unlock();  // Unmapping takes time.
}

Result<ComputeRequest> Regions::Decode(const v1::ComputeRequest& request, Framing framing) const {
  ComputeRequest decoded = server::Decode(request, framing);
  for (int c = 0; c < request.calls_size(); ++c) {
    const v1::Call& proto = request.calls(c);
    Call& call = decoded.calls[c];
    for (int a = 0; a < proto.arguments_size(); ++a)
      LOSSD_RETURN_IF_ERROR(
          Attach(proto.arguments(a), proto.arguments(a).name(), call.arguments[a]));
    if (call.grad_output)
      LOSSD_RETURN_IF_ERROR(Attach(proto.grad_output(), kGradOutput, *call.grad_output));
  }
  if (!request.result_region().empty()) {
    LOSSD_ASSIGN_OR_RETURN(decoded.result_region, Find(request.result_region(), "result_region"));
  }
  return decoded;
}

Result<SharedRegion> Regions::Find(const std::string& key, const std::string& blamed) const {
  const std::lock_guard lock(mutex_);
  if (const auto found = regions_.find(key); found != regions_.end()) return found->second;
  return Malformed(
      blamed, "names a shared region that the server does not have",
      "share it with a server that has --shared_memory, and keep that connection open.");
}

Status Regions::Attach(const v1::Argument& proto, const std::string& name,
                       Argument& argument) const {
  if (!proto.tensor().has_shared()) return Ok{};
  auto& tensor = std::get<InlineTensor>(argument.source);
  if (tensor.streamed || !tensor.bytes.empty())
    return Malformed(name, "is shared, and also has bytes of its own", "send it in one way.");
  LOSSD_RETURN_IF_ERROR(CheckLayout(name, tensor.dtype, tensor.shape));
  LOSSD_ASSIGN_OR_RETURN(const SharedRegion region, Find(proto.tensor().shared().region(), name));
  const int64_t offset = proto.tensor().shared().offset();
  const int64_t size = ByteCount(tensor.dtype, tensor.shape);
  if (offset < 0 || offset > std::ssize(region.bytes) - size) {
    return Malformed(name,
                     absl::StrCat("has ", size, " bytes at offset ", offset,
                                  ", but its region has ", region.bytes.size()),
                     "keep it inside the region.");
  }
  tensor.bytes = region.bytes.subspan(offset, size);
  tensor.shared = region.owner;
  tensor.gpu = region.gpu;
  return Ok{};
}

}  // namespace lossd::server
