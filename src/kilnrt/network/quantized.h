// Functions that add the layers of a quantised model to a network.
#pragma once  // internal

#include "kilnrt/network/builder.h"

namespace kilnrt {

// Adding this rounds a small float, and leaves the integer in the low bits. It is quicker than a conversion.
constexpr double integer_ruler = 0x1.8p23;

// As op::Quantize and op::Dequantize describe them. A parameter of a lower rank gets leading axes.
Value quantize(op::Quantize attributes, Value x, Value factor, Value zero, DType to);
Value dequantize(Value q, Value scale, Value zero, DType to, bool packed = false);

// A Dequantize's inputs. Views of it become views of these.
struct Dequantized {
  Value q, scale, zero;
  bool packed = false;

  template <typename Change>
  void change_parameters(const Change& change) {
    scale = change(scale);
    if (zero) zero = change(zero);
  }
  // Whether one scale serves all of each axis but this one, which has one too or else one for each element.
  bool varies_only_along(int axis) const {
    return count_of(scale.shape()) == 1 ||
           (count_of(scale.shape()) == q.size(axis) && scale.size(axis) == q.size(axis));
  }
};

// If x is a Dequantize, or a view of one that keeps its blocks whole.
std::optional<Dequantized> dequantized(Value x);

// The scale of a Dequantize that has none.
Value unit_scale(Value q);
// A parameter that has one element for each block of `shape`, with that element repeated over the block.
Value spread_blocks(Value parameter, const Shape& shape);
// Numbers from -8 to 7, two to a byte along the last axis, as a packed Dequantize takes them.
Value pack_nibbles(Value q);

// A Quantize or Dequantize of `inputs`, spelled out in simpler layers.
Value expand_quantize(const op::Quantize& attributes, const Values& inputs, DType to);
Value expand_dequantize(const op::Dequantize& attributes, const Values& inputs, DType to);

// What sums of products of this type are kept in: int32 for int8, and float32 for float8.
std::optional<DType> accumulator_of(DType narrow);
// Whether it is a Matmul or a Convolution that gives such sums.
bool is_narrow_product(const Layer& layer);
// As matmul(), giving such sums.
Value narrow_matmul(Value a, Value b, op::Matmul attributes = {});

}  // namespace kilnrt
