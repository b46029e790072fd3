// Decides which values are kept in memory, and in what order. All others are recomputed where they are
// used. It stores generously: fusion later takes back the stores that nobody needs.
#pragma once  // internal

#include "kilnrt/kernel/step.h"

namespace kilnrt::kernel {

struct Placement {
  bool stored = false;
  bool constant = false;  // the same on every call, so that it can be folded
  Axes order;             // outermost axis first, if a user has a preference
};

// For each layer of an expanded network.
std::vector<Placement> place(const Network& network, const Target& target);

// Whether a Reduce is long enough to be a kernel's row rather than a loop within one element.
bool is_row_reduction(const Layer& layer);

// The half type that x was widened from, seen through views; or else its own type.
DType narrowest_type(Value x);

Axes row_major(int rank);
Axes channels_last(int rank);

}  // namespace kilnrt::kernel
