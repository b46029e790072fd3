// Products of groups of rows, as in a mixture of experts or in attention whose heads share keys.
#pragma once  // internal

#include "kilnrt/network/builder.h"

namespace kilnrt {

// As op::GroupedMatmul describes it.
Value grouped_matmul(Value x, Value matrices, Value ends);
// Whether each of so many rows lies before the last of the `ends`.
Value is_in_a_group(Value ends, const Expr& rows);

// a[B, H, L, K] times b[B, G, K, N]. The heads that share a matrix become more rows of one product.
Value matmul_by_heads(Value a, Value b);

// A GroupedMatmul of `inputs`, spelled out in simpler layers.
Value expand_grouped_matmul(const Values& inputs);

}  // namespace kilnrt
