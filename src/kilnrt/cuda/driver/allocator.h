// A GPU's memory. CUDA's plain ways to free it wait for the whole device, so they are avoided.
#pragma once

#include "kilnrt/cuda/driver/device.h"

namespace kilnrt::cuda {

class Allocator {
 public:
  explicit Allocator(Device& device);

  // Any stream may use it at once. It is freed after the work that the null stream has by then.
  Memory allocate(size_t size);
  // Host memory that kernels can use too. No work may be using it when it is freed.
  Memory allocate_shared(size_t size);
  // The same for large blocks, which are not kept for reuse. Freeing one does wait for the whole device.
  Memory allocate_pinned(size_t size);
  // Keeps `owner` for as long as the graph, or any copy or instance of it, exists.
  void keep_with(CUgraph graph, std::shared_ptr<const void> owner);
  // Lets go of the owners whose graphs are gone.
  void collect();

 private:
  CUresult take(CUdeviceptr& address, size_t size);
  void give_back(CUdeviceptr address);

  Device& device_;
  Owned<CUstream> stream_;
  CUmemoryPool pool_ = nullptr;  // some virtual GPUs have none

  std::mutex mutex_;
  std::multimap<size_t, void*> spare_shared_;
  std::vector<std::shared_ptr<const void>> orphans_;
};

}  // namespace kilnrt::cuda
