// Products of groups of rows, as in a mixture of experts.
#pragma once  // internal

#include "kilnrt/network/builder.h"

namespace kilnrt {

// As op::GroupedMatmul describes it.
Value grouped_matmul(Value x, Value matrices, Value ends);
// Whether each of so many rows lies before the last of the `ends`.
Value is_in_a_group(Value ends, const Expr& rows);

// A GroupedMatmul of `inputs`, spelled out in simpler layers.
Value expand_grouped_matmul(const Values& inputs);

}  // namespace kilnrt
