// Generated kernels, loaded on a device and given their arguments.
#pragma once

#include "kilnrt/cuda/codegen/cache.h"
#include "kilnrt/cuda/driver/device.h"

namespace kilnrt::cuda {

// Sets each launch's `loaded`, compiling what neither the device nor the cache has. All engines on a
// device share its kernels.
void load_kernels(const std::vector<Launch*>& launches, Device& device, const Cache& cache);
// A kernel that was compiled elsewhere. Throws UnsupportedError if it is for another kind of GPU.
Owned<CUfunction> load_kernel(const std::string& entry, const op::Call::Kernel& kernel, Device& device);
// Puts a loaded kernel's machine code in the cache's memory.
void keep_kernel(const Launch& launch, Cache& cache);
// This may wait for the whole device, so it is left to builds.
void unload_unused_kernels(Device& device);

// `addresses` are by the launch's own numbering. The result lasts until the thread's next call of this.
CUDA_KERNEL_NODE_PARAMS parameters_of(const SizedLaunch& launch, Addresses addresses, bool backwards);

// Queues actions one after another.
class Sequence {
 public:
  Sequence(const Device& device, Stream stream)
      : stream_(stream), can_overlap_(device.gpu().architecture >= 90) {}

  // On Hopper and later, each kernel but the first starts while the one before it still runs, and waits
  // for its results itself.
  void run(const SizedTactic& tactic, Addresses addresses);

 private:
  Stream stream_;
  bool can_overlap_;
  bool is_first_ = true;
  bool backwards_ = true;
};

// Each kernel starts at the end of its data where the action before it stopped, which is the part that the
// L2 cache still holds. Gives the direction of `action`, from that of the one before.
inline bool runs_backwards(const SizedAction& action, bool before) {
  return std::holds_alternative<SizedLaunch>(action) && !before;
}

}  // namespace kilnrt::cuda
