// Attention in the forms that back ends take it.
#pragma once  // internal

#include "kilnrt/kernel/step.h"

namespace kilnrt::kernel {

// A mask's summary has a byte for each square of this many queries and keys: 0, or one of the marks.
constexpr int summary_side = 64;
constexpr int all_hidden = 1, all_shown = 2;
// With fewer keys, skipping some saves less than it costs.
constexpr int least_keys_to_skip = 512;

// With no more queries than this, attention is bound by reading its keys.
constexpr int few_queries = 16;

// Attention that the target does not keep whole: with deeper heads if it keeps those, else as GEMMs and a
// softmax.
Value expand_attention(const op::Attention& a, const Values& inputs, const Target& target);

// The same attention with a boolean mask as bits, and their summary if it is long, or with a float32 mask as
// a formula. No value if it has neither.
Value for_tensor_cores(const op::Attention& a, const Values& inputs);

// Whether an attention kernel does better to work out each element of its mask than to load it.
bool is_cheap_mask(const Kernel& code);

}  // namespace kilnrt::kernel
