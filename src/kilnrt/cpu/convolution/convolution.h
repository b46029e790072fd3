// The ways to run a Convolution step. Its sizes are constants.
#pragma once

#include "kilnrt/cpu/gemm/gemm.h"

namespace kilnrt::cpu {

// The channels of each group.
struct GroupSizes {
  int64_t inputs, outputs;
};

// These four also take a step of unknown size, if its weight's is known.
GroupSizes group_sizes_of(const kernel::Convolution& step);
// The weight as one [window * inputs, outputs] matrix for each of `groups`.
kernel::View filter_matrices(const kernel::Convolution& step, int64_t groups);
// A transposed step's weight as [inputs, outputs] matrices, by group and tap.
kernel::View tap_matrices(const kernel::Convolution& step);
// Whether one vector spans several groups, as in a depthwise convolution.
bool has_narrow_groups(const kernel::Convolution& step);

void add_narrow_groups(Pipeline& pipeline, const kernel::Convolution& step, const Output& output);
void add_transposed(Pipeline& pipeline, const kernel::Convolution& step, const Output& output);
// As a product, with a row for each pixel of the result.
void add_direct(Pipeline& pipeline, const kernel::Convolution& step, const Output& output);
// Says whether it took the step: it does if the weights are constant and it would be faster.
bool add_winograd(Pipeline& pipeline, const kernel::Convolution& step, const Output& output);

}  // namespace kilnrt::cpu
