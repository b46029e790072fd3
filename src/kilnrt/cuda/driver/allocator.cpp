#include "kilnrt/cuda/driver/allocator.h"

#include <bit>

#include "kilnrt/base/hooks.h"

namespace kilnrt::cuda {

Allocator::Allocator(Device& device) : device_(device), stream_(device.make_stream()) {
  const CUmemPoolProps properties{.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                  .location = {CU_MEM_LOCATION_TYPE_DEVICE, device.ordinal()}};
  if (KILNRT_FUNCTION(driver, cuMemPoolCreate)(&pool_, &properties) != CUDA_SUCCESS) pool_ = nullptr;
}

CUresult Allocator::take(CUdeviceptr& address, size_t size) {
  if (pool_ == nullptr) return KILNRT_FUNCTION(driver, cuMemAlloc)(&address, size);
  const CUresult result =
      KILNRT_FUNCTION(driver, cuMemAllocFromPoolAsync)(&address, size, pool_, stream_.get());
  KILNRT_CU(cuStreamSynchronize, stream_.get());
  return result;
}

// With nothing to wait for, it goes back to the driver now, where other allocators can have it.
void Allocator::give_back(CUdeviceptr address) {
  if (pool_ == nullptr) return KILNRT_CU(cuMemFree, address);
  const bool is_idle = KILNRT_FUNCTION(driver, cuStreamQuery)(nullptr) == CUDA_SUCCESS;
  KILNRT_CU(cuMemFreeAsync, address, is_idle ? stream_.get() : nullptr);
  if (!is_idle) return;
  KILNRT_CU(cuStreamSynchronize, stream_.get());
  KILNRT_CU(cuMemPoolTrimTo, pool_, 0);
}

Memory Allocator::allocate(size_t size) {
  collect();
  const Device::Scope scope(device_);
  size = std::max<size_t>(size, 1);
  CUdeviceptr address = 0;
  const CUresult result = with_memory([&] { return take(address, size); });
  if (result != CUDA_ERROR_OUT_OF_MEMORY) {
    check(result, "cuMemAlloc");
    return device_.own<void*>(std::bit_cast<void*>(address),
                              [this, address](void* /*same*/) { give_back(address); });
  }
  // A cache cannot give back a block of which some part is in use, but it can lend the rest.
  Memory loan = borrow_memory(device_.ordinal(), size);
  require(loan != nullptr, "out of GPU memory: ", size, " bytes were needed");
  void* start = loan.get();
  return device_.own<void*>(
      start, [loan = std::move(loan)](void* /*same*/) { KILNRT_CU(cuStreamSynchronize, nullptr); });
}

Memory Allocator::allocate_shared(size_t size) {
  void* address = nullptr;
  {
    const std::scoped_lock lock(mutex_);
    if (auto spare = spare_shared_.extract(size)) address = spare.mapped();
  }
  if (address == nullptr) {
    const Device::Scope scope(device_);
    KILNRT_CU(cuMemHostAlloc, &address, size, CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE);
  }
  return {address, [this, size](void* block) {
            const std::scoped_lock lock(mutex_);
            spare_shared_.emplace(size, block);
          }};
}

Memory Allocator::allocate_pinned(size_t size) {
  const Device::Scope scope(device_);
  void* address = nullptr;
  const CUresult result = KILNRT_FUNCTION(driver, cuMemHostAlloc)(
      &address, size, CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE);
  require(result != CUDA_ERROR_OUT_OF_MEMORY, "out of page-locked host memory: ", size, " bytes were needed");
  check(result, "cuMemHostAlloc");
  return device_.own<void*>(address, [](void* dying) { KILNRT_CU(cuMemFreeHost, dying); });
}

// The driver tells of the graph's end on a thread that may not call CUDA, so the owner is only set aside.
void Allocator::keep_with(CUgraph graph, std::shared_ptr<const void> owner) {
  using Held = std::pair<Allocator*, std::shared_ptr<const void>>;
  const CUhostFn set_aside = [](void* given) {
    const std::unique_ptr<Held> held(static_cast<Held*>(given));
    const std::scoped_lock lock(held->first->mutex_);
    held->first->orphans_.push_back(std::move(held->second));
  };
  CUuserObject object = nullptr;
  KILNRT_CU(cuUserObjectCreate, &object, new Held(this, std::move(owner)), set_aside, 1,
            CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  KILNRT_CU(cuGraphRetainUserObject, graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
}

void Allocator::collect() {
  std::vector<std::shared_ptr<const void>> dying;
  const std::scoped_lock lock(mutex_);
  dying.swap(orphans_);
}

}  // namespace kilnrt::cuda
