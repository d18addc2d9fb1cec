// CUDA's functions for devices, errors, streams and events.

#include <cstdio>

#include "tests/gpusim/machine.h"

using gpusim::Call;
using gpusim::Machine;
using gpusim::Require;

struct CUevent_st {  // NOLINT(readability-identifier-naming)
  // A place in a stream. An event that was never recorded has happened already.
  struct Mark {
    void Reach() const {
      if (stream != nullptr) stream->queue.RunUntil(count);
    }

    cudaStream_t stream = nullptr;
    uint64_t count = 0;
  };

  static CUevent_st& Of(cudaEvent_t handle) {
    Require(handle != nullptr && !handle->destroyed, cudaErrorInvalidResourceHandle,
            "the event is destroyed");
    handle->device->CheckAlive();
    return *handle;
  }

  Mark Latest() {
    const std::lock_guard lock(mutex);
    return mark;
  }

  gpusim::Device* device;
  bool blocks;
  std::mutex mutex;
  Mark mark;
  std::atomic<bool> destroyed = false;
};

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

cudaError_t cudaGetDeviceCount(int* count) {
  // As on a machine with no driver, which leaves the count unwritten.
  if (Machine::Get().device_count() == 0) return cudaErrorInsufficientDriver;
  *count = Machine::Get().device_count();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return Call([&] { Machine::Get().SetCurrent(device); });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return Call([&] {
    *properties = {};
    std::snprintf(properties->name, sizeof(properties->name), "Simulated GPU %d",
                  Machine::Get().device(device).ordinal);
    properties->major = 7;
    properties->minor = 5;
    properties->multiProcessorCount = 2;
    properties->memoryPoolsSupported = 1;
    properties->totalGlobalMem = gpusim::kDeviceBytes;
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return Call([&] {
    Require(attribute == cudaDevAttrKernelExecTimeout, cudaErrorNotSupported,
            "that attribute is not simulated");
    *value = Machine::Get().device(device).Suffers("display") ? 1 : 0;
  });
}

cudaError_t cudaSetDeviceFlags(unsigned flags) {
  return Call([&] {
    Machine::Get().Current().waits_block =
        (flags & cudaDeviceScheduleMask) == cudaDeviceScheduleBlockingSync;
  });
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorInsufficientDriver:
      return "simulated lack of a driver";
    case cudaErrorMemoryAllocation:
      return "simulated lack of memory";
    default:
      return "simulated fault, described on standard error";
  }
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return Call([&] { *stream = Machine::Get().Current().NewStream(); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return Call([&] {
    const bool blocks = CUstream_st::Of(stream).device->waits_block;
    Machine::Get().AddTraffic({.waits = 1, .spinning_waits = blocks ? 0 : 1});
    stream->queue.RunUntil(stream->queue.End());
    stream->device->CheckAlive();
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return Call([&] {
    Require(CUstream_st::Of(stream).queue.IsIdle(), cudaErrorNotReady,
            "a stream is destroyed with work that nothing has waited for");
    stream->destroyed = true;
  });
}

// A thread that keeps asking is waiting. So the work is then done, unless it is held.
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  constexpr int kPollsOfAWait = 3;
  thread_local int polls = 0;
  const cudaError_t code = Call([&] { CUstream_st::Of(stream); });
  if (code != cudaSuccess || stream->queue.IsIdle()) return code;
  if (++polls % kPollsOfAWait != 0 || stream->device->Suffers("hold")) return cudaErrorNotReady;
  return Call([&] {
    Machine::Get().AddTraffic({.waits = 1});
    stream->queue.RunUntil(stream->queue.End());
    stream->device->CheckAlive();
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return Call([&] {
    CUstream_st::Of(stream).Enqueue([mark = CUevent_st::Of(event).Latest()] { mark.Reach(); });
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return Call([&] {
    *event = new CUevent_st{&Machine::Get().Current(), (flags & cudaEventBlockingSync) != 0};
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return Call([&] { CUevent_st::Of(event).destroyed = true; });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return Call([&] {
    Require(CUevent_st::Of(event).device == CUstream_st::Of(stream).device,
            cudaErrorInvalidResourceHandle, "wrong device: the event and the stream differ");
    const std::lock_guard lock(event->mutex);
    event->mark = {stream, stream->queue.End()};
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return Call([&] {
    Machine::Get().AddTraffic({.waits = 1, .spinning_waits = CUevent_st::Of(event).blocks ? 0 : 1});
    event->Latest().Reach();
    event->device->CheckAlive();
  });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
