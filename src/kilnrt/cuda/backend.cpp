#include "kilnrt/cuda/backend.h"

#include <bit>

#include "kilnrt/cuda/driver/allocator.h"
#include "kilnrt/cuda/driver/kernels.h"
#include "kilnrt/cuda/launch/fixed.h"
#include "kilnrt/cuda/launch/launcher.h"
#include "kilnrt/cuda/tuning/gpu_bench.h"
#include "kilnrt/cuda/tuning/selection.h"

namespace kilnrt::cuda {
namespace {

// Destructors use it, so a failure is left for the next call on the device to report.
class EventFence final : public Fence {
 public:
  explicit EventFence(Device& device) : device_(device), event_(device.make_event(CU_EVENT_DISABLE_TIMING)) {}

  void record(Stream stream) override {
    device_.quietly([&] { KILNRT_CU(cuEventRecord, event_.get(), static_cast<CUstream>(stream)); });
  }
  void wait() override {
    device_.quietly([&] { KILNRT_CU(cuEventSynchronize, event_.get()); });
  }
  void hold_back(Stream stream) override {
    device_.quietly([&] { KILNRT_CU(cuStreamWaitEvent, static_cast<CUstream>(stream), event_.get(), 0); });
  }

 private:
  Device& device_;
  Owned<CUevent> event_;
};

class GpuRoutine final : public SegmentRoutine {
 public:
  GpuRoutine(const Plan& plan, const stage::Segment& segment, std::span<const Memory> constants,
             std::shared_ptr<Tuner> tuner, Device& device)
      : SegmentRoutine(plan, segment, constants, std::move(tuner)), device_(device) {}

  std::unique_ptr<Launcher> bind(const SymbolValues& sizes, const Placer& place,
                                 Stream /*stream*/) const override {
    const Device::Scope scope(device_);
    return make_launcher(with_sizes(sizes, place), device_);
  }

 private:
  Device& device_;
};

class GpuBackend final : public Backend {
 public:
  GpuBackend(int ordinal, const BackendOptions& options)
      : device_(Device::get(ordinal)),
        tuner_(new Tuner{
            device_.name(),
            device_.gpu(),
            options,
            {},
            [&device = device_](Cache& cache) { return open_bench(device, cache); },
            [&device = device_](const kernel::Step& step) { return fixed_tactic(step, &device); }}) {}

  kernel::Target target() const override { return gpu_target(device_.gpu()); }
  size_t alignment() const override { return 16; }
  bool is_on_host() const override { return false; }

  bool can_read(const Location& location) const override {
    if (location.on_host) return false;
    const Device::Scope scope(device_);
    int ordinal = -1;
    KILNRT_FUNCTION(driver, cuPointerGetAttribute)(&ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                                   std::bit_cast<CUdeviceptr>(location.address));
    return ordinal == device_.ordinal();
  }

  Memory allocate(size_t size) override { return device_.memory().allocate(size); }
  Memory allocate_shared(size_t size) override { return device_.memory().allocate_shared(size); }
  Memory allocate_pinned(size_t size) override { return device_.memory().allocate_pinned(size); }

  // Each allocation waits for the driver.
  bool packs_constants() const override { return true; }

  void copy(void* to, const void* from, size_t size, Stream stream) override {
    if (size == 0) return;
    const Device::Scope scope(device_);
    KILNRT_CU(cuMemcpyAsync, std::bit_cast<CUdeviceptr>(to), std::bit_cast<CUdeviceptr>(from), size,
              static_cast<CUstream>(stream));
  }

  void clear(void* address, size_t size) override {
    if (size == 0) return;
    const Device::Scope scope(device_);
    KILNRT_CU(cuMemsetD8Async, std::bit_cast<CUdeviceptr>(address), 0, size, nullptr);
  }

  void wait(Stream stream) override {
    const Device::Scope scope(device_);
    KILNRT_CU(cuStreamSynchronize, static_cast<CUstream>(stream));
  }

  std::unique_ptr<Fence> make_fence() override {
    const Device::Scope scope(device_);
    return std::make_unique<EventFence>(device_);
  }

  uint64_t capture_of(Stream stream) override { return stream != nullptr ? capture_on(stream).second : 0; }
  void keep_for_capture(Stream stream, std::shared_ptr<const void> owner) override {
    const Device::Scope scope(device_);
    device_.memory().keep_with(capture_on(stream).first, std::move(owner));
  }
  void free_orphans() override { device_.memory().collect(); }

  // Keys cover the architecture and the GPU's name, so another device's entries are never looked up.
  std::string export_cache() override { return tuner_->cache.to_blob(); }
  void import_cache(std::string_view blob) override { tuner_->cache.import_blob(blob); }

  void prepare_folding(const Plan& plan) override {
    const Device::Scope scope(device_);
    const std::scoped_lock lock(folding_mutex_);
    folding_ = folding_tactics(plan, *tuner_);
  }

  void fold(const Plan& plan, const kernel::Step& step, Addresses addresses) override {
    const Device::Scope scope(device_);
    const std::scoped_lock lock(folding_mutex_);
    const SizedTactic tactic = with_sizes(folding_.at(&step - plan.folding.data()), {}).value();
    const Memory workspace = tactic.workspace_bytes > 0 ? allocate(tactic.workspace_bytes) : nullptr;
    std::vector<void*> all(addresses.begin(), addresses.end());
    all.push_back(workspace.get());
    Sequence(device_, nullptr).run(tactic, all);
  }

  std::unique_ptr<Routine> compile(const Plan& plan, const stage::Segment& segment,
                                   Constants constants) override {
    const std::vector<Memory> kept = keep_all(constants);
    wait(nullptr);  // tuning reads the constants, on a stream of its own
    auto routine = std::make_unique<GpuRoutine>(plan, segment, kept, tuner_, device_);
    unload_unused_kernels(device_);
    return routine;
  }

 private:
  // The graph that the stream is being captured in, and the capture's number counted from 1.
  std::pair<CUgraph, uint64_t> capture_on(Stream stream) {
    const Device::Scope scope(device_);
    CUstreamCaptureStatus status{};
    cuuint64_t number = 0;
    CUgraph graph = nullptr;
    KILNRT_CU(cuStreamGetCaptureInfo, static_cast<CUstream>(stream), &status, &number, &graph, nullptr,
              nullptr, nullptr);
    return {graph, status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? number + 1 : 0};
  }

  Device& device_;
  std::shared_ptr<Tuner> tuner_;
  std::mutex folding_mutex_;
  std::vector<Tactic> folding_;
};

}  // namespace

std::shared_ptr<Backend> make_backend(int device, const BackendOptions& options) {
  return std::make_shared<GpuBackend>(device, options);
}

}  // namespace kilnrt::cuda
