// Functions that add layers to a network and work out their types. Axes may be negative here.
// Elementwise functions broadcast as NumPy does, where only a constant 1 stretches, but never promote.
#pragma once

#include "kilnrt/network/network.h"

#pragma GCC visibility push(default)
namespace kilnrt {

// --- Sources

Value input(Network& network, std::string name, Type type);
Value constant(Network& network, Bytes bytes, Type type, std::string name = {});
Value state(Network& network, Bytes initial, Type type, std::string name);
Value full(Network& network, Scalar value, DType dtype, const Shape& shape = {});
// Rank 0, with the dtype of `like`.
Value scalar_like(Value like, Scalar value);
Value size_value(Network& network, const Expr& value);
Value iota(Network& network, const Expr& count);
// Each element's position on `axis`: it has the rank of `shape`, and size 1 on the other axes.
Value positions(Network& network, const Shape& shape, int axis);
Value seed(Network& network);

// The number that fills `x`, if it is a literal seen through views.
std::optional<Scalar> literal_of(Value x);

// --- Elementwise

Shape broadcast_shapes(const Shape& a, const Shape& b);
Value map(Fn fn, Values operands);
Value cast(Value x, DType to);
Value bitcast(Value x, DType to);
// Half and float8 types as f32; any other type as it is.
Value widen(Value x);

// A value, or a number that takes the type of the value beside it.
struct Operand {
  Operand(Value value) : value(value) {}
  Operand(Scalar number) : number(number) {}
  Operand(int number) : number(number) {}
  Operand(int64_t number) : number(number) {}
  Operand(double number) : number(number) {}

  Value value;
  Scalar number;
};

Value map(Fn fn, const Operand& a, const Operand& b);
inline Value map(Fn fn, Value x) { return map(fn, Values{x}); }
Value select(Value condition, const Operand& if_true, const Operand& if_false);

inline Value operator+(const Operand& a, const Operand& b) { return map(Fn::add, a, b); }
inline Value operator-(const Operand& a, const Operand& b) { return map(Fn::sub, a, b); }
inline Value operator*(const Operand& a, const Operand& b) { return map(Fn::mul, a, b); }
inline Value operator/(const Operand& a, const Operand& b) { return map(Fn::div, a, b); }
inline Value operator&(Value a, const Operand& b) { return map(Fn::bit_and, a, b); }
inline Value operator|(Value a, const Operand& b) { return map(Fn::bit_or, a, b); }
inline Value operator^(Value a, const Operand& b) { return map(Fn::bit_xor, a, b); }
inline Value operator-(Value x) { return map(Fn::neg, x); }
inline Value operator~(Value x) { return map(Fn::bit_not, x); }
inline Value eq(const Operand& a, const Operand& b) { return map(Fn::eq, a, b); }
inline Value ne(const Operand& a, const Operand& b) { return map(Fn::ne, a, b); }
inline Value lt(const Operand& a, const Operand& b) { return map(Fn::lt, a, b); }
inline Value le(const Operand& a, const Operand& b) { return map(Fn::le, a, b); }
inline Value gt(const Operand& a, const Operand& b) { return map(Fn::lt, b, a); }
inline Value ge(const Operand& a, const Operand& b) { return map(Fn::le, b, a); }
inline Value minimum(const Operand& a, const Operand& b) { return map(Fn::min, a, b); }
inline Value maximum(const Operand& a, const Operand& b) { return map(Fn::max, a, b); }

// --- Movement

// `axis` counted from the front. Throws Error if it is out of range.
int wrap_axis(int64_t axis, int rank);

Value reshape(Value x, Shape shape);
Value unsqueeze(Value x, int axis);
Value squeeze(Value x, int axis);
Value permute(Value x, Axes order);
Value transpose(Value x, int a, int b);
Value move_axis(Value x, int from, int to);
// `count` elements from `start` on, which must all exist.
Value slice(Value x, int axis, const Expr& start, const Expr& count, const Expr& step = 1);
// May add leading axes.
Value broadcast(Value x, const Shape& shape);
// One amount for each axis. Negative amounts crop.
Value pad(Value x, const Shape& before, const Shape& after, const Operand& fill);
Value concat(const Values& parts, int axis);

// These index the leading axes, as op::Gather and op::Scatter say. The indices, updates and mask
// are broadcast, and the indices cast to i64.
Value gather(Value data, Values indices);
Value scatter(Value data, Values indices, Value updates, std::optional<Fn> combine = {}, Value mask = {});
// Replaces `axis` of x with the axes of `index`.
Value take(Value x, int axis, Value index);
// result[..., i, ...] = x[..., index[..., i, ...], ...], with the shape of `index`.
Value take_along(Value x, int axis, Value index);

// --- Reductions and products

// The axes stay, with size 1. No axes means no reduction.
Value reduce(Fn fn, Value x, Axes axes);
// Of a floating type; summed and divided in its arithmetic type.
Value mean(Value x, const Axes& axes);
Value scan(Fn fn, Value x, int axis);
// For each of `count` elements, the number of the last segment that starts at or before it.
Value segment_numbers(Value starts, const Expr& count);
// The first `count` of the positions that sort `axis`.
Value sort_positions(Value x, int axis, bool descending, const Expr& count);
// `sizes` are those of the result's pooled axes.
Value pool(op::Pool attributes, Value x, const Shape& sizes);
Value softmax(Value x, int axis, bool log = false);
Value normalize(Value x, Axes axes, double epsilon, bool centered);

// Both operands have rank 2 or more; their leading axes broadcast.
Value matmul(Value a, Value b, Value bias = {});
// `sizes` are those of the result's spatial axes. The windows' sizes are taken from the weight.
Value convolve(op::Convolution attributes, Value x, Value weight, Value bias, const Shape& sizes);
// The mask is broadcast.
Value attention(op::Attention attributes, Value q, Value k, Value v, Value mask = {});

// --- Effects

// Gives a new symbol the value of the one-element integer tensor `x`, at run time.
void bind_size(const Expr& symbol, Value x);
void check(Value condition, std::string message);
// The i64 [count, rank] positions of the true elements of `mask`, in order. Binds the new symbol `count`.
Value nonzero(Value mask, const Expr& count);

}  // namespace kilnrt
#pragma GCC visibility pop
