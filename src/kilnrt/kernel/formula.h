// Elementwise work on attention's scores, in the form that lets a kernel do it in registers.
#pragma once  // internal

#include "kilnrt/kernel/elements.h"

namespace kilnrt::kernel {

// A matrix product that `suits`, and that x is an elementwise function of.
Value product_behind(Value x, const std::function<bool(Value)>& suits);

// Attention over `qkv` whose scores become what `changed` is for `product`, which has them in the same order.
// No value unless that is an elementwise function of them and of values that do not depend on them.
Value attention_with_formula(op::Attention attributes, const Values& qkv, Value product, Value changed);

// The same attention with its float32 mask as a formula, and the places that it hides as a boolean mask.
Value mask_as_formula(op::Attention attributes, const Values& inputs);

// The formula of an Attention layer, as its step's `mask_code`.
Kernel code_of_formula(Value attention, Elements elements);

}  // namespace kilnrt::kernel
