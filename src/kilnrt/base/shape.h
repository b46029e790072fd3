#pragma once

#include <string>
#include <vector>

#include "kilnrt/base/dtype.h"
#include "kilnrt/base/expr.h"

#pragma GCC visibility push(default)
namespace kilnrt {

using Shape = std::vector<Expr>;

struct Type {
  DType dtype = DType::f32;
  Shape shape;
  bool operator==(const Type&) const = default;
};

Expr count_of(const Shape& shape);
bool is_static(const Shape& shape);
// In elements, for row-major order.
Shape dense_strides(const Shape& shape);
Expr dot(const Shape& index, const Shape& strides);
// The index of the element at row-major position `position`.
Shape unflatten(const Expr& position, const Shape& shape);
std::vector<int64_t> evaluate(const Shape& shape, const SymbolValues& values);

std::ostream& operator<<(std::ostream& out, const Shape& shape);  // [s0, 3]
std::ostream& operator<<(std::ostream& out, const Type& type);    // float32[s0, 3]

}  // namespace kilnrt
#pragma GCC visibility pop
