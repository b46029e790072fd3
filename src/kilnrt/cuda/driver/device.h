// One GPU, through the driver's API. It uses the primary context, as PyTorch does.
#pragma once

#include <cuda.h>

#include <mutex>

#include "kilnrt/cuda/driver/libraries.h"
#include "kilnrt/cuda/driver/properties.h"

namespace kilnrt::cuda {

class Allocator;

void check(CUresult result, const char* call);

#define KILNRT_CU(name, ...) check(KILNRT_FUNCTION(driver, name)(__VA_ARGS__), #name)

// Owns a driver or library handle.
template <typename Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

// Tries again, after the memory hook, if the GPU is out of memory.
CUresult with_memory(const std::function<CUresult()>& call);

// Nothing here waits for the whole device: that would stall other people's streams, and spoil their captures.
class Device {
 public:
  // Devices last as long as the process.
  static Device& get(int ordinal);

  // Makes the device current on this thread while it lives. It also lets the thread allocate and wait
  // while a graph is being captured.
  class Scope {
   public:
    explicit Scope(const Device& device) : Scope(device.context_) {}
    explicit Scope(CUcontext context);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  };

  int ordinal() const { return ordinal_; }
  // What generated kernels may count on, which can be less than it has.
  const Gpu& gpu() const { return gpu_; }
  int own_architecture() const { return properties_.gpu.architecture; }
  const std::string& name() const { return properties_.name; }
  Allocator& memory() { return *allocator_; }

  // Does the work with the device current, and ignores its errors: the driver may be gone at exit.
  void quietly(const std::function<void()>& work) noexcept;
  // Wraps a handle so that `release` frees it, quietly.
  template <typename Handle>
  Owned<Handle> own(Handle handle, std::function<void(Handle)> release) {
    return {handle, [this, release](Handle dying) { quietly([&] { release(dying); }); }};
  }
  Owned<CUstream> make_stream();
  Owned<CUevent> make_event(unsigned flags);

  // Records the work that `record` queues on the stream that it is given, after the nodes `after`.
  // Gives the last of the new nodes.
  std::vector<CUgraphNode> capture(CUgraph graph, const std::vector<CUgraphNode>& after,
                                   const std::function<void(Stream)>& record);

 private:
  explicit Device(int ordinal);

  int ordinal_;
  Properties properties_;
  Gpu gpu_;
  CUcontext context_ = nullptr;
  std::unique_ptr<Allocator> allocator_;
  Owned<CUstream> capture_stream_;
  std::mutex capture_mutex_;
};

}  // namespace kilnrt::cuda
