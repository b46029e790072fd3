#include "kilnrt/cuda/driver/device.h"

#include <algorithm>
#include <bit>

#include "kilnrt/base/error.h"
#include "kilnrt/cuda/backend.h"

namespace kilnrt::cuda {

void check(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  const char* reason = "an unknown error";
  KILNRT_FUNCTION(driver, cuGetErrorString)(result, &reason);
  fail("CUDA's ", call, " failed: ", reason ? reason : "an unknown error");
}

int device_count() {
  int count = 0;
  if (!has_driver() || KILNRT_FUNCTION(driver, cuInit)(0) != CUDA_SUCCESS) return 0;
  KILNRT_CU(cuDeviceGetCount, &count);
  return count;
}

// Without a Device, since the GPU may be too old for one.
void download(void* to, const void* address, size_t size) {
  const auto from = std::bit_cast<CUdeviceptr>(address);
  int ordinal = 0;
  require<InputError>(
      device_count() > 0 && KILNRT_FUNCTION(driver, cuPointerGetAttribute)(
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
  const int count = device_count();
  require(ordinal >= 0 && ordinal < count, "there is no device cuda:", ordinal, ": this machine has ", count,
          " usable GPUs");
  CUdevice device = 0;
  KILNRT_CU(cuDeviceGet, &device, ordinal);
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    KILNRT_CU(cuDeviceGetAttribute, &value, which, device);
    return value;
  };
  gpu_ = {10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
              attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
          attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)};
  char name[256] = {};
  KILNRT_CU(cuDeviceGetName, name, sizeof name - 1, device);
  name_ = name;
  require<UnsupportedError>(gpu_.architecture >= 80, name_,
                            " is too old: KilnRT needs an Ampere GPU or a later one");
  KILNRT_CU(cuDevicePrimaryCtxRetain, &context_, device);
  const Scope scope(*this);
  KILNRT_CU(cuStreamCreate, &capture_stream_, CU_STREAM_NON_BLOCKING);
}

Device::Scope::Scope(CUcontext context) { KILNRT_CU(cuCtxPushCurrent, context); }
Device::Scope::~Scope() { KILNRT_FUNCTION(driver, cuCtxPopCurrent)(nullptr); }

void Device::clean_up(const std::function<void()>& release, bool wait_first) noexcept {
  try {
    const Scope scope(*this);
    const std::scoped_lock lock(capture_mutex_);
    if (wait_first) KILNRT_CU(cuCtxSynchronize);
    release();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): nobody is left to tell
  }
}

Memory Device::allocate(size_t size) {
  const Scope scope(*this);
  CUdeviceptr address = 0;
  const CUresult result = KILNRT_FUNCTION(driver, cuMemAlloc)(&address, std::max<size_t>(size, 1));
  require(result != CUDA_ERROR_OUT_OF_MEMORY, "out of GPU memory: ", size, " bytes were needed");
  check(result, "cuMemAlloc");
  void* pointer = std::bit_cast<void*>(address);
  return own<void*>(pointer, [address](void* /*same*/) { KILNRT_CU(cuMemFree, address); }, true);
}

Memory Device::allocate_shared(size_t size) {
  const Scope scope(*this);
  void* address = nullptr;
  KILNRT_CU(cuMemHostAlloc, &address, size, CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE);
  return own<void*>(address, [](void* block) { KILNRT_CU(cuMemFreeHost, block); }, true);
}

std::vector<CUgraphNode> Device::capture(CUgraph graph, const std::vector<CUgraphNode>& after,
                                         const std::function<void(Stream)>& record) {
  const std::scoped_lock lock(capture_mutex_);
  KILNRT_CU(cuStreamBeginCaptureToGraph, capture_stream_, graph, after.data(), nullptr, after.size(),
            CU_STREAM_CAPTURE_MODE_RELAXED);
  std::vector<CUgraphNode> last;
  try {
    record(capture_stream_);
    CUstreamCaptureStatus status{};
    const CUgraphNode* nodes = nullptr;
    const CUgraphEdgeData* edges = nullptr;
    size_t count = 0;
    KILNRT_CU(cuStreamGetCaptureInfo, capture_stream_, &status, nullptr, nullptr, &nodes, &edges, &count);
    last.assign(nodes, nodes + count);
  } catch (const Error&) {
    KILNRT_FUNCTION(driver, cuStreamEndCapture)(capture_stream_, &graph);
    throw;
  }
  KILNRT_CU(cuStreamEndCapture, capture_stream_, &graph);
  return last;
}

}  // namespace kilnrt::cuda
