#pragma once

#include "kilnrt/plan/backend.h"

namespace kilnrt::cuda {

// The kernels are made when the sizes are known, so a routine only holds the segment's constants.
class SegmentRoutine final : public Routine {
 public:
  // It is given the address of every buffer.
  using Binder = std::function<std::unique_ptr<Launcher>(const SymbolValues&, std::vector<void*>, Stream)>;

  SegmentRoutine(const stage::Segment& segment, std::span<const Memory> constants, Binder binder)
      : binder_(std::move(binder)) {
    for (const kernel::Step& step : segment.steps) {
      for (const kernel::BufferId id : reads_of(step)) {
        if (constants[id]) constants_[id] = constants[id];
      }
    }
  }

  std::unique_ptr<Launcher> bind(const SymbolValues& sizes, Addresses addresses,
                                 Stream stream) const override {
    std::vector<void*> all(addresses.begin(), addresses.end());
    for (const auto& [id, memory] : constants_) all[id] = memory.get();
    return binder_(sizes, std::move(all), stream);
  }

 private:
  Binder binder_;
  std::map<kernel::BufferId, Memory> constants_;
};

}  // namespace kilnrt::cuda
