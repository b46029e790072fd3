#include "kilnrt/cpu/backend.h"

#include <cstring>

#include "kilnrt/base/error.h"
#include "kilnrt/cpu/launcher.h"
#include "kilnrt/cpu/routine.h"
#include "kilnrt/cpu/simd/primitives.h"
#include "kilnrt/cpu/threads/limits.h"

namespace kilnrt::cpu {
namespace {

using kernel::Step;

bool keeps_whole(const Layer& layer) {
  if (layer.type.dtype != DType::f32 && !is_half(layer.type.dtype)) return false;
  // Its kernel does not round scores.
  if (const auto* attention = std::get_if<op::Attention>(&layer.op))
    return !attention->spelled_out || layer.inputs.size() == 3 || !is_half(layer.inputs[3].dtype());
  const auto* convolution = std::get_if<op::Convolution>(&layer.op);
  return !convolution || (!convolution->windows.empty() && convolution->windows.size() <= 3);
}

// Groups narrower than a vector are quicker in float32.
bool multiplies_narrow(const Layer& layer) {
  if (layer.type.dtype != DType::i32) return false;
  const auto* convolution = std::get_if<op::Convolution>(&layer.op);
  if (convolution == nullptr) return true;
  return !convolution->windows.empty() && convolution->windows.size() <= 3 &&
         (convolution->groups == 1 ||
          provably_at_most(convolution->groups * primitives().lanes, layer.type.shape[1]));
}

// The two weights of a byte must share a scale.
bool reads_narrow_weights(const kernel::Matmul& step) {
  if (step.a.dtype != DType::f32 && !is_half(step.a.dtype)) return false;
  return !step.packed || !step.scale || step.b.sizes[0].value() % step.scale->sizes[0].value() == 0;
}

class CpuBackend : public Backend {
 public:
  explicit CpuBackend(int threads) : threads_(threads) {}

  kernel::Target target() const override {
    return {.keeps_whole = keeps_whole,
            .weights_along_k = true,
            .multiplies_narrow = multiplies_narrow,
            .reads_narrow_weights = reads_narrow_weights,
            .multiplies_groups = true,
            .gathers_keys = true};
  }
  size_t alignment() const override { return sizeof(double); }
  bool can_read(const Location& location) const override { return location.on_host; }

  Memory allocate(size_t size) override { return allocate_host(size); }
  Memory allocate_shared(size_t size) override { return allocate_host(size); }
  Memory upload(const Bytes& bytes) override { return std::const_pointer_cast<void>(bytes.data); }

  void copy(void* to, const void* from, size_t size, Stream /*stream*/) override {
    if (size != 0) std::memmove(to, from, size);
  }
  void clear(void* address, size_t size) override { std::memset(address, 0, size); }
  void wait(Stream /*stream*/) override {}

  void fold(const Plan& plan, const Step& step, Addresses addresses) override {
    Weights none({}, threads_);
    LauncherFactory(plan, {&step, 1}).make({}, none)->run(addresses, nullptr);
  }

  std::unique_ptr<Routine> compile(const Plan& plan, const stage::Segment& segment,
                                   Constants constants) override {
    return make_routine(plan, segment, std::move(constants), threads_);
  }

 private:
  int threads_;
};

}  // namespace

std::shared_ptr<Backend> make_backend(const BackendOptions& options) {
  require(options.threads >= 0, "the number of threads must not be negative, but is ", options.threads);
  primitives();  // reports a bad KILNRT_CPU_ISA here, rather than in a worker
  return std::make_shared<CpuBackend>(choose_threads(options.threads));
}

}  // namespace kilnrt::cpu
