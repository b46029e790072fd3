#include "kilnrt/cuda/driver/device.h"

#include <bit>

#include "kilnrt/base/hooks.h"
#include "kilnrt/cuda/backend.h"
#include "kilnrt/cuda/driver/allocator.h"

namespace kilnrt::cuda {

void check(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  KILNRT_FUNCTION(driver, cuGetErrorString)(result, &reason);
  fail("CUDA's ", call, " failed: ", reason ? reason : str("error ", result));
}

CUresult with_memory(const std::function<CUresult()>& call) {
  const CUresult result = call();
  if (result != CUDA_ERROR_OUT_OF_MEMORY) return result;
  ask_for_memory();
  return call();
}

// Without a Device, since the GPU may be too old for one.
void download(void* to, const void* address, size_t size) {
  const auto from = std::bit_cast<CUdeviceptr>(address);
  int ordinal = 0;
  require<InputError>(
      is_present(Library::driver) && KILNRT_FUNCTION(driver, cuPointerGetAttribute)(
                                         &ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, from) == CUDA_SUCCESS,
      "a weight is said to be on a GPU, but no GPU has its address");
  CUdevice device = 0;
  CUcontext context = nullptr;
  KILNRT_CU(cuDeviceGet, &device, ordinal);
  KILNRT_CU(cuDevicePrimaryCtxRetain, &context, device);
  const Device::Scope scope(context);
  KILNRT_CU(cuMemcpyDtoH, to, from, size);
}

Device& Device::get(int ordinal) {
  static std::mutex mutex;
  static auto* devices = new std::map<int, Device*>;  // outlives engines that are freed at exit
  const std::scoped_lock lock(mutex);
  Device*& device = (*devices)[ordinal];
  if (!device) device = new Device(ordinal);
  return *device;
}

Device::Device(int ordinal) : ordinal_(ordinal) {
  try {
    properties_ = properties_of(ordinal);
  } catch (const Error& error) {
    fail("there is no device cuda:", ordinal, ": ", error.what());
  }
  const std::string obstacle = obstacle_to(properties_);
  require<UnsupportedError>(obstacle.empty(), obstacle);
  gpu_ = as_limited(properties_.gpu);
  CUdevice device = 0;
  KILNRT_CU(cuDeviceGet, &device, ordinal);
  KILNRT_CU(cuDevicePrimaryCtxRetain, &context_, device);
  const Scope scope(*this);
  capture_stream_ = make_stream();
  allocator_ = std::make_unique<Allocator>(*this);
}

Device::Scope::Scope(CUcontext context) {
  KILNRT_CU(cuCtxPushCurrent, context);
  KILNRT_FUNCTION(driver, cuThreadExchangeStreamCaptureMode)(&mode_);
}

Device::Scope::~Scope() {
  KILNRT_FUNCTION(driver, cuThreadExchangeStreamCaptureMode)(&mode_);
  KILNRT_FUNCTION(driver, cuCtxPopCurrent)(nullptr);
}

void Device::quietly(const std::function<void()>& work) noexcept {
  try {
    const Scope scope(*this);
    work();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): nobody is left to tell
  }
}

Owned<CUstream> Device::make_stream() {
  CUstream stream = nullptr;
  KILNRT_CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  return own<CUstream>(stream, [](CUstream dying) { KILNRT_CU(cuStreamDestroy, dying); });
}

Owned<CUevent> Device::make_event(unsigned flags) {
  CUevent event = nullptr;
  KILNRT_CU(cuEventCreate, &event, flags);
  return own<CUevent>(event, [](CUevent dying) { KILNRT_CU(cuEventDestroy, dying); });
}

std::vector<CUgraphNode> Device::capture(CUgraph graph, const std::vector<CUgraphNode>& after,
                                         const std::function<void(Stream)>& record) {
  const std::scoped_lock lock(capture_mutex_);
  KILNRT_CU(cuStreamBeginCaptureToGraph, capture_stream_.get(), graph, after.data(), nullptr, after.size(),
            CU_STREAM_CAPTURE_MODE_RELAXED);
  std::vector<CUgraphNode> last;
  try {
    record(capture_stream_.get());
    CUstreamCaptureStatus status{};
    const CUgraphNode* nodes = nullptr;
    const CUgraphEdgeData* edges = nullptr;
    size_t count = 0;
    KILNRT_CU(cuStreamGetCaptureInfo, capture_stream_.get(), &status, nullptr, nullptr, &nodes, &edges,
              &count);
    last.assign(nodes, nodes + count);
  } catch (const Error&) {
    KILNRT_FUNCTION(driver, cuStreamEndCapture)(capture_stream_.get(), &graph);
    throw;
  }
  KILNRT_CU(cuStreamEndCapture, capture_stream_.get(), &graph);
  return last;
}

}  // namespace kilnrt::cuda
