// Pieces that several families of converters are made of.
#pragma once

#include "kilnrt/convert/promote.h"
#include "kilnrt/convert/registry.h"

#pragma GCC visibility push(default)
namespace kilnrt {

// All of 0 to rank - 1, or its last `count`.
Axes all_axes(int rank);
Axes last_axes(int rank, int count);
// shape[begin:end], as in Python.
Shape sub_shape(const Shape& shape, int begin, std::optional<int> end = {});
Shape operator+(Shape a, const Shape& b);
// An argument that has an entry for each of `rank` axes, or one for all.
Shape per_axis(const Call& c, Call::Name name, int rank, const Shape& fallback);

// `if_true` where the condition is 1, else `if_false`.
Expr choose(const Expr& condition, const Expr& if_true, const Expr& if_false);

Value flatten(Value x);
// Element `index` of `axis`, which goes.
Value pick(Value x, int axis, const Expr& index);
// A [C] vector with the rank to broadcast against axis 1 of a tensor of rank `rank`.
Value per_channel(Value x, int rank);
Value full_like(Value x, Scalar value);
Value is_nan(Value x);
// As i64, with negative indices counted from the end.
Value wrap_indices(Value index, const Expr& size);
// x with `part` in the place of slice(x, axis, start, part.size(axis), step).
Value replace_slice(Value x, int axis, const Expr& start, Value part, const Expr& step = 1);
// x with `part` in the place of view(x). The view must work on values of any network and dtype.
Value replace_view(Value x, const std::function<Value(Value)>& view, Value part);
// A new size that has the value of the one-element integer tensor `x`, at run time.
Expr size_from(Value x, Range range = {});

// torch.matmul, of any ranks; and x times the transpose of `weight`, plus an optional bias.
Value matrix_product(Value a, Value b);
Value linear(Value x, Value weight, Value bias = {});

// The result of `x[indices]`, and `x[indices] = values`. No value among the indices stands for `:`.
Value advanced_index(Value x, const Values& indices);
Value advanced_put(Value x, const Values& indices, Value values, bool accumulate);

}  // namespace kilnrt
#pragma GCC visibility pop
