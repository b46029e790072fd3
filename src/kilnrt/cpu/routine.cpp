#include "kilnrt/cpu/routine.h"

#include <malloc.h>

#include "kilnrt/cpu/gemm/gemm.h"
#include "kilnrt/cpu/launcher.h"
#include "kilnrt/cpu/lookups.h"

namespace kilnrt::cpu {
namespace {

using kernel::BufferId;
using kernel::Step;

// Packs the step's weights, and lists the buffers that it still has to read.
std::vector<BufferId> pack_step(Weights& weights, Step step) {
  if (auto* matmul = std::get_if<kernel::Matmul>(&step.work)) {
    if (pack_matmul(weights, *matmul)) matmul->b = matmul->a;
  } else if (auto* convolution = std::get_if<kernel::Convolution>(&step.work)) {
    if (pack_convolution(weights, *convolution)) convolution->weight = convolution->x;
  }
  return kernel::reads_of(step);
}

class CpuRoutine : public Routine {
 public:
  CpuRoutine(const Plan& plan, const std::vector<Step>& steps, std::shared_ptr<Weights> weights)
      : launchers_(plan, steps), weights_(std::move(weights)) {
    // Each weight goes after the last step that packs it, so that they are never all held twice.
    std::vector<int> readers(weights_->count());
    for (const Step& step : steps) {
      for (const BufferId buffer : reads_of(step)) ++readers.at(buffer);
    }
    int64_t total = 0, dropped = 0;
    for (BufferId buffer = 0; buffer < readers.size(); ++buffer) total += weights_->size_of(buffer);
    for (const Step& step : steps) {
      for (const BufferId buffer : pack_step(*weights_, step)) {
        if (buffer < readers.size()) ++readers[buffer];  // the launcher reads it as it is
      }
      for (const BufferId buffer : reads_of(step)) {
        if (--readers[buffer] > 0) continue;
        dropped += weights_->size_of(buffer);
        weights_->drop(buffer);
      }
      // The holes that reordered weights leave in the heap would add to the peak.
      if (dropped > std::max<int64_t>(total / 16, 2 << 20)) {
        malloc_trim(0);
        dropped = 0;
      }
    }
    weights_->keep_copies();
  }

  std::unique_ptr<Launcher> bind(const SymbolValues& sizes, const Placer& place,
                                 Stream /*stream*/) const override {
    return launchers_.make(sizes, *weights_, place);
  }

 private:
  LauncherFactory launchers_;
  std::shared_ptr<Weights> weights_;
};

}  // namespace

std::unique_ptr<Routine> make_routine(const Plan& plan, const stage::Segment& segment, Constants constants,
                                      int threads) {
  const auto weights = std::make_shared<Weights>(std::move(constants), threads);
  return std::make_unique<CpuRoutine>(plan, with_packed_lookups(segment.steps, *weights), weights);
}

}  // namespace kilnrt::cpu
