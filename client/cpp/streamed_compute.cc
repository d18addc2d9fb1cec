#include "client/cpp/streamed_compute.h"

#include <algorithm>
#include <map>
#include <set>

#include "client/cpp/gpu_tensors.h"
#include "client/cpp/tensor_stream.h"

namespace lossd::client {
namespace {

// An argument, and its part of the header.
struct Parcel : Outgoing {
  v1::Tensor* proto;
};

// What a try's arguments need until it ends.
struct Shipment {
  std::vector<std::shared_ptr<Region>> regions;
  std::vector<Tensor> on_host;
  std::vector<Bytes> streamed;
};

std::vector<Parcel> ParcelsOf(const Draft& draft, v1::ComputeRequest& request) {
  std::vector<Parcel> parcels;
  const auto add = [&](v1::Argument& argument) {
    if (argument.has_tensor())
      parcels.push_back({draft.outgoing[parcels.size()], argument.mutable_tensor()});
  };
  for (v1::Call& call : *request.mutable_calls()) {
    std::ranges::for_each(*call.mutable_arguments(), add);
    if (call.has_grad_output()) add(*call.mutable_grad_output());
  }
  return parcels;
}

// What a tensor takes of a region.
int64_t Padded(int64_t bytes) {
  constexpr int64_t kAlignment = 256;
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

// Gives the parcels their places in a new region, if there is one.
Region* PlaceInRegion(Regions& regions, const CudaContext* gpu, const std::vector<Parcel>& parcels,
                      Shipment& shipment) {
  int64_t total = 0;
  for (const Parcel& parcel : parcels) total = std::min(kTooLarge, total + Padded(parcel.size()));
  std::shared_ptr<Region> region = regions.Borrow(total, gpu);
  if (region == nullptr) return nullptr;
  int64_t offset = 0;
  for (const Parcel& parcel : parcels) {
    parcel.proto->set_streamed(false);
    parcel.proto->mutable_shared()->set_region(region->key);
    parcel.proto->mutable_shared()->set_offset(offset);
    offset += Padded(parcel.size());
  }
  return shipment.regions.emplace_back(std::move(region)).get();
}

std::byte* PlaceOf(const Parcel& parcel, const Region& region) {
  return region.memory.bytes.data() + parcel.proto->shared().offset();
}

Status ShipOnGpu(Regions& regions, const CudaContext& gpu, const std::vector<Parcel>& parcels,
                 Shipment& shipment) {
  const Region* const region = PlaceInRegion(regions, &gpu, parcels, shipment);
  if (region == nullptr) return Ok{};
  std::map<CudaContext::Stream, std::string> streams;
  for (const Parcel& parcel : parcels) {
    if (!gpu.Copy(PlaceOf(parcel, *region), parcel.tensor->gpu_address, parcel.size(),
                  parcel.stream))
      return GpuFailure(gpu, parcel.name);
    streams.emplace(parcel.stream, parcel.name);
  }
  for (const auto& [stream, name] : streams) {  // The server's streams know nothing of these.
    if (!gpu.Wait(stream)) return GpuFailure(gpu, name);
  }
  return Ok{};
}

Status ShipInside(const Connection& connection, const std::vector<Parcel>& parcels) {
  for (const Parcel& parcel : parcels) {
    LOSSD_ASSIGN_OR_RETURN(const Tensor tensor, OnHost(parcel.name, *parcel.tensor, parcel.stream,
                                                       connection.allocator()));
    parcel.proto->Clear();
    LOSSD_RETURN_IF_ERROR(client::Encode(parcel.name, tensor, nullptr, *parcel.proto));
  }
  return Ok{};
}

Status ShipOnHost(const Connection& connection, const std::vector<Parcel>& parcels,
                  Shipment& shipment) {
  int64_t total = 0;
  for (const Parcel& parcel : parcels) total = std::min(kTooLarge, total + parcel.size());
  if (total <= kMaxUnaryBytes) return ShipInside(connection, parcels);
  for (const Parcel& parcel : parcels) {
    LOSSD_ASSIGN_OR_RETURN(
        shipment.on_host.emplace_back(),
        OnHost(parcel.name, *parcel.tensor, parcel.stream, connection.allocator()));
    LOSSD_RETURN_IF_ERROR(CheckSize(parcel.name, shipment.on_host.back()));
  }
  const Region* const region = PlaceInRegion(connection.regions(), nullptr, parcels, shipment);
  for (size_t i = 0; i < parcels.size(); ++i) {
    if (region == nullptr) {
      shipment.streamed.push_back(shipment.on_host[i].bytes);
    } else {
      std::ranges::copy(shipment.on_host[i].bytes, PlaceOf(parcels[i], *region));
    }
  }
  return Ok{};
}

// Gives each tensor the shortest way that there is.
Status Ship(const Connection& connection, std::vector<Parcel> parcels, Shipment& shipment) {
  std::map<const CudaContext*, std::vector<Parcel>> by_gpu;
  for (const Parcel& parcel : parcels) {
    if (parcel.gpu != nullptr) by_gpu[parcel.gpu].push_back(parcel);
  }
  for (const auto& [gpu, its] : by_gpu)
    LOSSD_RETURN_IF_ERROR(ShipOnGpu(connection.regions(), *gpu, its, shipment));
  std::erase_if(parcels, [](const Parcel& parcel) { return parcel.proto->has_shared(); });
  return ShipOnHost(connection, parcels, shipment);
}

std::shared_ptr<Region> RegionFor(const v1::ResultSizes& sizes, const CudaContext* gpu,
                                  Regions& regions) {
  if (auto region = gpu == nullptr ? nullptr : regions.Borrow(sizes.region_bytes(), gpu)) {
    region->has_held_results = true;
    return region;
  }
  return sizes.region_bytes() > kMaxUnaryBytes ? regions.Borrow(sizes.region_bytes()) : nullptr;
}

// Their earlier work may take so long that the server would give up on an open stream. A new region
// is proved on the default stream. A failure shows in the copies that follow.
void WaitForGpus(const Draft& draft) {
  std::set<std::pair<const CudaContext*, CudaContext::Stream>> busy = {{draft.result_gpu, nullptr}};
  for (const Outgoing& each : draft.outgoing)
    busy.insert({{each.gpu, each.stream}, {each.gpu, nullptr}});
  for (const auto& [gpu, stream] : busy) {
    if (gpu != nullptr) gpu->Wait(stream);
  }
}

bool ReturnsTensors(const v1::Call& call) {
  return call.wrt_size() > 0 || !(call.has_keep() || call.gradients_only());
}

}  // namespace

Result<v1::ComputeRequest> WholeRequest(const Connection& connection, const Draft& draft) {
  v1::ComputeRequest request = draft.request;
  LOSSD_RETURN_IF_ERROR(ShipInside(connection, ParcelsOf(draft, request)));
  return request;
}

Result<std::vector<CallResult>> ComputeStreamed(const Connection& connection,
                                                grpc::ClientContext& context, const Draft& draft) {
  WaitForGpus(draft);
  Shipment shipment;
  TensorStream stream(connection, context, "ComputeStream");
  v1::ComputeStreamRequest message;
  const bool previews = std::ranges::any_of(draft.request.calls(), ReturnsTensors) &&
                        connection.regions().AreOffered();
  if (previews) {
    *message.mutable_preview() = draft.request;
    stream.Tell(message);
  }
  v1::ComputeRequest& header = *message.mutable_header() = draft.request;
  LOSSD_RETURN_IF_ERROR(Ship(connection, ParcelsOf(draft, header), shipment));

  v1::ComputeStreamResponse response;
  Arrivals arrivals = {connection.allocator()};
  if (previews) {
    LOSSD_RETURN_IF_ERROR(stream.Hear(response));
    arrivals.region = RegionFor(response.result_sizes(), draft.result_gpu, connection.regions());
  }
  if (arrivals.region != nullptr)
    header.set_result_region(shipment.regions.emplace_back(arrivals.region)->key);
  LOSSD_RETURN_IF_ERROR(stream.Open(message, shipment.streamed, response));
  LOSSD_ASSIGN_OR_RETURN(auto results, Decode(response.header(), arrivals));
  LOSSD_RETURN_IF_ERROR(stream.Receive(arrivals.pending));
  for (const auto& region : shipment.regions) region->is_reusable = true;
  return results;
}

}  // namespace lossd::client
