// All of a lowered network's steps in the order they run, and who touches each buffer.
#pragma once  // internal

#include <set>

#include "kilnrt/kernel/lower.h"

namespace kilnrt::kernel {

class Timeline {
 public:
  // Takes the steps out of `lowered`, until `commit` puts those that are left back.
  explicit Timeline(Lowered& lowered);
  void commit();

  int size() const { return static_cast<int>(slots_.size()); }
  // Null at the end of a block, and where a step was removed.
  const Step* at(int time) const { return slots_[time].step ? &*slots_[time].step : nullptr; }
  void set(int time, std::optional<Step> step);
  bool same_block(int a, int b) const { return slots_[a].home == slots_[b].home; }

  // The ends of blocks count as readers of their operands and writers of their results.
  const std::set<int>& readers(BufferId buffer) const { return readers_[buffer]; }
  const std::set<int>& writers(BufferId buffer) const { return writers_[buffer]; }
  static bool any_between(const std::set<int>& times, int after, int before);
  // Whether the step at `time` could run before or after all the steps between the two times, were it not
  // for its reading of `ignored`.
  bool is_independent(int time, int after, int before, BufferId ignored = none) const;

 private:
  struct Slot {
    std::optional<Step> step;
    std::vector<Step>* home;
    std::vector<BufferId> reads, writes;
  };

  std::vector<Slot> slots_;
  std::vector<std::set<int>> readers_, writers_;
};

}  // namespace kilnrt::kernel
