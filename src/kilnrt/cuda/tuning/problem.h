// A step apart from where its operands lie. The layers of a model repeat a few problems, so each is
// generated, tuned and given its sizes once for all of them.
#pragma once

#include <deque>

#include "kilnrt/cuda/tactic.h"

namespace kilnrt::cuda {

struct Problem {
  kernel::Step step;  // its buffers are numbered from 0
  std::vector<kernel::Buffer> buffers;
  Shape symbols = {};
  Shape extents = {};
  Expr results = 0;
  std::string text = {};  // problems with the same text share their picks
  // By step and buffer. Timing takes them in turn, so that weights are no likelier to be in the cache than in
  // a call.
  std::vector<std::vector<void*>> constants = {};

  bool is_static() const { return symbols.empty(); }
  std::vector<int64_t> values_in(const SymbolValues& sizes) const { return evaluate(symbols, sizes); }
  SymbolValues sizes_from(const std::vector<int64_t>& values) const;
};

struct Problems {
  struct Instance {
    size_t problem;
    std::vector<kernel::BufferId> buffers;  // the plan's for each of the problem's, and then the workspace
  };

  // `constants` is by BufferId.
  Problems(const Plan& plan, std::span<const kernel::Step> steps, Addresses constants);

  std::deque<Problem> all;
  std::vector<Instance> instances;  // by step
};

}  // namespace kilnrt::cuda
