#include "kilnrt/cuda/tuning/gpu_bench.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kilnrt/base/error.h"
#include "kilnrt/cuda/driver/allocator.h"
#include "kilnrt/cuda/driver/graph.h"
#include "kilnrt/plan/arena.h"

namespace kilnrt::cuda {
namespace {

class GpuBench final : public Bench {
 public:
  GpuBench(Device& device, Cache& cache) : device_(device), scope_(device), cache_(cache) {}
  ~GpuBench() override {
    if (stream_) KILNRT_FUNCTION(driver, cuStreamSynchronize)(stream_.get());
  }

  void load(const std::vector<Launch*>& launches) override { load_kernels(launches, device_, cache_); }
  void keep(const Launch& launch) override { keep_kernel(launch, cache_); }

  bool set_up(const Problem& problem, const SymbolValues& sizes) override {
    if (!stream_) stream_ = device_.make_stream();
    problem_ = &problem;
    sizes_ = sizes;
    std::vector<size_t> offsets = {0};
    for (size_t id = 0; id < problem.buffers.size(); ++id)
      offsets.push_back(offsets.back() +
                        (problem.constants[0][id] ? 0 : (bytes(id) / arena_alignment + 1) * arena_alignment));
    if (!reserve(operands_, offsets.back())) return false;
    addresses_ = problem.constants[0];
    for (size_t id = 0; id < problem.buffers.size(); ++id) {
      if (addresses_[id] != nullptr) continue;
      addresses_[id] = static_cast<char*>(operands_.memory.get()) + offsets[id];
      fill_with_numbers(id);
    }
    addresses_.push_back(nullptr);
    return true;
  }

  bool accepts(const SizedTactic& sized, std::string& refusal) override {
    if (!reserve_workspace(sized)) return refusal = "there is no room for a library's workspace", false;
    const std::optional<kernel::View>& out = sized.tactic->must_keep_nan;
    const kernel::BufferId operand = out ? views_of(problem_->step).front().buffer : kernel::none;
    if (out) fill(operand, 0xff);
    try {
      Sequence(device_, stream_.get()).run(sized, addresses_);
    } catch (const Error& error) {
      return refusal = error.what(), false;
    }
    if (!out) return true;
    int64_t first = 0;
    const char* result =
        static_cast<char*>(addresses_[out->buffer]) + evaluate(out->offset, sizes_) * size_of(out->dtype);
    KILNRT_CU(cuMemcpyDtoHAsync, &first, std::bit_cast<CUdeviceptr>(result), size_of(out->dtype),
              stream_.get());
    fill_with_numbers(operand);
    KILNRT_CU(cuStreamSynchronize, stream_.get());
    if (std::isnan(Scalar::read(out->dtype, &first).as_double())) return true;
    return refusal = "a library's ReLU turns NaN into 0", false;
  }

  double time(const SizedTactic& tactic) override {
    require(reserve_workspace(tactic), "out of GPU memory: ", tactic.workspace_bytes, " bytes were needed");
    static std::mutex mutex;  // timings mean little side by side
    const std::scoped_lock lock(mutex);
    std::vector<std::vector<void*>> sets = problem_->constants;
    for (std::vector<void*>& set : sets) {
      set.push_back(nullptr);
      std::ranges::transform(set, addresses_, set.begin(),
                             [](void* own, void* shared) { return own ? own : shared; });
    }
    return time_tactic(tactic, {sets.begin(), sets.end()}, stream_.get(), device_);
  }

 private:
  struct Scratch {
    Memory memory;
    size_t size = 0;
  };

  size_t bytes(size_t id) const { return bytes_of(problem_->buffers[id].type, sizes_); }

  bool reserve(Scratch& scratch, size_t size) {
    if (size <= scratch.size) return true;
    KILNRT_CU(cuStreamSynchronize, stream_.get());
    scratch = {};
    try {
      scratch = {device_.memory().allocate(size), size};
    } catch (const Error&) {
      return false;
    }
    return true;
  }

  bool reserve_workspace(const SizedTactic& tactic) {
    const bool has_room = reserve(workspace_, tactic.workspace_bytes);
    addresses_.back() = workspace_.memory.get();
    return has_room;
  }

  void fill(size_t id, unsigned char byte) const {
    KILNRT_CU(cuMemsetD8Async, std::bit_cast<CUdeviceptr>(addresses_[id]), byte, bytes(id), stream_.get());
  }

  // Ordinary numbers in every floating type: zeros and NaN take short cuts.
  void fill_with_numbers(size_t id) const { fill(id, is_float(problem_->buffers[id].type.dtype) ? 0x3c : 0); }

  Device& device_;
  Device::Scope scope_;
  Cache& cache_;
  Owned<CUstream> stream_;
  Scratch operands_, workspace_;
  const Problem* problem_ = nullptr;
  SymbolValues sizes_;
  std::vector<void*> addresses_;
};

}  // namespace

std::unique_ptr<Bench> open_bench(Device& device, Cache& cache) {
  return std::make_unique<GpuBench>(device, cache);
}

}  // namespace kilnrt::cuda
