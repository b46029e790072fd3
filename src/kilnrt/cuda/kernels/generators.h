// The generators of kernels, one for each kind of work.
#pragma once

#include "kilnrt/cuda/tactic.h"

namespace kilnrt::cuda {

// Fused loops: elementwise work, windows and row reductions. Portable.
Candidates loop_candidates(const kernel::Kernel& kernel, const Setting& setting);
Launch loop_launch(const kernel::Kernel& kernel, const Setting& setting);
Candidates chain_candidates(const kernel::Chain& chain, const Setting& setting);

// Portable.
Candidates scan_candidates(const kernel::Scan& scan, const Setting& setting);
Candidates sort_candidates(const kernel::Sort& sort, const Setting& setting);

// Portable. Its weights are stored with the channel innermost.
bool is_small_depthwise(const Layer& layer);
Candidates depthwise_candidates(const kernel::Step& step, const Setting& setting);

// Matmul and convolution on Hopper's tensor cores. There are none for a step that does not suit them.
Candidates wgmma_candidates(const kernel::Step& step, const Setting& setting);
// Portable: the same on the tensor cores of Ampere and later.
Candidates mma_candidates(const kernel::Step& step, const Setting& setting);
// Whether they take an int8 convolution.
bool suits_narrow_convolution(const Layer& layer);

// Portable: a matmul of up to 32 rows, or a grouped one, on the tensor cores of Ampere and later.
Candidates few_rows_candidates(const kernel::Step& step, const Setting& setting);
// Whether it takes a GroupedMatmul, whose groups may be a few times as tall.
bool suits_grouped_kernel(const Layer& layer);
// Whether any of these kernels takes the narrow weights.
bool suits_narrow_weights(const kernel::Matmul& matmul);
// Writes them to the workspace in the type of the other operand, with K innermost.
Launch widening_launch(const kernel::Matmul& matmul, const Setting& setting);

bool suits_attention_kernel(const Layer& layer);
// For half types, on tensor cores.
Candidates attention_candidates(const kernel::Attention& attention, const Setting& setting);
// Portable.
Candidates float_attention_candidates(const kernel::Attention& attention, const Setting& setting);

}  // namespace kilnrt::cuda
