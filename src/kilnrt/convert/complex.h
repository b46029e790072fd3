// Complex tensors. The network holds each as torch.view_as_real does: with a last axis more, of two parts.
// A node that has one goes to the row "complex::name", and never to the converter for real tensors.
#pragma once  // internal

#include "kilnrt/convert/composite.h"

namespace kilnrt {

// With no imaginary part, it is real.
struct Complex {
  Value re, im;

  Complex each(const std::function<Value(Value)>& change) const { return {change(re), im ? change(im) : im}; }
  Complex conjugate() const { return {re, im ? -im : im}; }
};

Value hypotenuse(Value a, Value b);
Complex parts_of(Value pairs);
Value pairs_of(const Complex& z);

// Whether any argument or result is a complex tensor, number or dtype.
bool has_complex(const aten::Node& node, const aten::Graph& graph);
Match find_complex_converter(const aten::Node& node);

// A tensor or a number, real or complex, with parts of `dtype`.
Complex complex_at(const Call& call, size_t position, DType dtype);

// The real operator's converter on one part of each operand. `takes_imaginary` is asked of each in turn, and
// is told whether it is complex. A real one's imaginary part is zero.
Datum convert_part(const Call& call, const std::function<bool(bool is_complex)>& takes_imaginary);
bool is_complex(const aten::Argument& argument, const aten::Graph& graph);

}  // namespace kilnrt
