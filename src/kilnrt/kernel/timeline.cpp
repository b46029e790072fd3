#include "kilnrt/kernel/timeline.h"

#include <algorithm>

namespace kilnrt::kernel {

Timeline::Timeline(Lowered& lowered) : readers_(lowered.buffers.size()), writers_(lowered.buffers.size()) {
  const auto take = [&](std::vector<Step>& steps) {
    for (Step& step : steps) {
      slots_.push_back({.home = &steps});
      set(size() - 1, std::move(step));
    }
    steps.clear();
  };
  take(lowered.folding);
  for (Block& block : lowered.blocks) {
    take(block.steps);
    for (const BufferId buffer : block.operands) readers_[buffer].insert(size());
    for (const BufferId buffer : block.results) writers_[buffer].insert(size());
    slots_.push_back({.home = nullptr});
  }
}

void Timeline::commit() {
  for (Slot& slot : slots_) {
    if (slot.step) slot.home->push_back(std::move(*slot.step));
  }
}

void Timeline::set(int time, std::optional<Step> step) {
  Slot& slot = slots_[time];
  for (const BufferId buffer : slot.reads) readers_[buffer].erase(time);
  for (const BufferId buffer : slot.writes) writers_[buffer].erase(time);
  slot.step = std::move(step);
  slot.reads = slot.step ? reads_of(*slot.step) : std::vector<BufferId>{};
  slot.writes = slot.step ? writes_of(*slot.step) : std::vector<BufferId>{};
  for (const BufferId buffer : slot.reads) readers_[buffer].insert(time);
  for (const BufferId buffer : slot.writes) writers_[buffer].insert(time);
}

bool Timeline::any_between(const std::set<int>& times, int after, int before) {
  const auto next = times.upper_bound(after);
  return next != times.end() && *next < before;
}

bool Timeline::is_independent(int time, int after, int before, BufferId ignored) const {
  const Slot& slot = slots_[time];
  for (const BufferId buffer : slot.reads) {
    if (buffer != ignored && any_between(writers_[buffer], after, before)) return false;
  }
  for (const BufferId buffer : slot.writes) {
    if (any_between(readers_[buffer], after, before)) return false;
    for (auto other = writers_[buffer].upper_bound(after); other != writers_[buffer].end() && *other < before;
         ++other) {
      if (overwrites(*at(*other)) || overwrites(*at(time))) return false;
    }
  }
  return true;
}

}  // namespace kilnrt::kernel
