// The generators of kernels, one for each kind of work.
#pragma once

#include "kilnrt/cuda/tactic.h"

namespace kilnrt::cuda {

// Fused loops: elementwise work, windows and row reductions. Portable.
Candidates loop_candidates(const kernel::Kernel& kernel, const Setting& setting);
Launch loop_launch(const kernel::Kernel& kernel, const Setting& setting);

// Portable.
Candidates scan_candidates(const kernel::Scan& scan, const Setting& setting);
Candidates sort_candidates(const kernel::Sort& sort, const Setting& setting);

// Portable. Its weights are stored with the channel innermost.
bool is_small_depthwise(const Layer& layer);
Candidates depthwise_candidates(const kernel::Step& step, const Setting& setting);

// Matmul and convolution on Hopper's tensor cores. There are none for a step that does not suit them.
Candidates gemm_candidates(const kernel::Step& step, const Setting& setting);
// Whether they take an int8 convolution.
bool suits_narrow_convolution(const Layer& layer, const Gpu& gpu);

bool suits_attention_kernel(const Layer& layer);
// For half types, on tensor cores.
Candidates attention_candidates(const kernel::Attention& attention, const Setting& setting);
// Portable.
Candidates float_attention_candidates(const kernel::Attention& attention, const Setting& setting);

}  // namespace kilnrt::cuda
