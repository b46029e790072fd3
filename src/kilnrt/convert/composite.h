// Pieces of the composite operators. Those that compute take f32 or f64: a converter widens half types
// first and casts back last, so that its result is rounded once.
#pragma once

#include <cmath>
#include <numbers>

#include "kilnrt/convert/common.h"

#pragma GCC visibility push(default)
namespace kilnrt {

// --- Converters

// `body` of the first argument as f32 or f64, cast to the result's type.
Converter widening(Value (*body)(const Call&, Value));
Converter widening(Value (*body)(Value));
// The same for two arguments, each a tensor or a number.
Converter widening(Value (*body)(Value, Value));

// --- Small values

// A size as a rank-0 value with the dtype of `like`.
Value size_like(Value like, const Expr& size);
Value at_least_1d(Value x);
// `positions` for every axis.
Values all_positions(Network& network, const Shape& shape);
// A vector with the rank to broadcast along `axis`.
Value along_axis(Value vector, int axis, int rank);
Shape with_size(Shape shape, int axis, const Expr& size);
// x moved `count` places up `axis`, with `fill` in the places left empty.
Value shifted(Value x, int axis, const Expr& count, const Operand& fill);

// --- Elementwise

inline Value abs(Value x) { return map(Fn::abs, x); }
inline Value exp(Value x) { return map(Fn::exp, x); }
inline Value log(Value x) { return map(Fn::log, x); }
inline Value log1p(Value x) { return map(Fn::log1p, x); }
inline Value sqrt(Value x) { return map(Fn::sqrt, x); }
inline Value tanh(Value x) { return map(Fn::tanh, x); }
inline Value floor(Value x) { return map(Fn::floor, x); }
inline Value square(Value x) { return x * x; }
inline Value is_infinite(Value x) { return eq(abs(x), HUGE_VAL); }
inline Value clamp(Value x, const Operand& low, const Operand& high) {
  return minimum(maximum(x, low), high);
}

Value sigmoid(Value x);
Value log_sigmoid(Value x);
Value gelu(Value x);
Value xlogy(Value x, Value y);
Value log_add_exp(Value a, Value b);
Value copy_sign(Value magnitude, Value sign);
// The function that does `fn` in `dtype`: a sum of bools is their max, and a product their min.
Fn combiner(Fn fn, DType dtype);

// --- Reductions

// A reduction's "dim" and "keepdim" arguments. No dim stands for all axes.
struct Reduction {
  Reduction(const Call& call, int rank);
  Reduction(Axes axes, bool keep);
  // Drops the reduced axes from a result that still has them, unless they are to stay.
  Value finish(Value reduced) const;

  Axes axes;
  bool keep;
};

// As with `reduce`, the axes stay.
inline Value sum(Value x, const Axes& axes) { return reduce(combiner(Fn::add, x.dtype()), x, axes); }
Value count_true(Value mask, const Axes& axes);
Expr count_along(Value x, const Axes& axes);
Value variance(Value x, const Axes& axes, double correction);
Value vector_norm(Value x, const Axes& axes, double order);
// The position of the first NaN, or else of the first least (Fn::min) or greatest (Fn::max) element.
Value position_of_extreme(Fn fn, Value x, int axis);

// Here they go.
Value sum_over(Value x, int axis);
Value total(Fn fn, Value x);
Value last_axis_norm(Value x, double order);

// --- Others

// The call's beta * addend + alpha * product, in its result's type. `product` is not yet rounded to that.
// A beta of 0 drops the addend, NaNs and all.
Value scaled_sum(const Call& call, Value addend, Value product, bool by_blas);

// While `goes_on`, replaces the carried values by `step`'s, and gives the last of them. Both functions get
// the carried values and then the others, in a network of their own; no value among the others stays so.
Values repeat_while(const Values& carried, const Values& others,
                    const std::function<Value(const Values&)>& goes_on,
                    const std::function<Values(const Values&)>& step);

// The [2, count] rows and columns of the elements on and above, or on and below, a diagonal.
Value triangle_indices(Network& network, int64_t rows, int64_t columns, int64_t diagonal, bool upper);
// Numbers in [0, 1) that are new on every call, and independent of every other draw.
Value uniform(const Call& call, const Shape& shape, DType dtype);

}  // namespace kilnrt
#pragma GCC visibility pop
