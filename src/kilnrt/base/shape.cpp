#include "kilnrt/base/shape.h"

#include <algorithm>

#include "kilnrt/base/error.h"

namespace kilnrt {

Expr count_of(const Shape& shape) {
  Expr count = 1;
  for (const Expr& size : shape) count = count * size;
  return count;
}

bool is_static(const Shape& shape) { return std::ranges::all_of(shape, &Expr::is_constant); }

Shape dense_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t i = shape.size(); i-- > 1;) strides[i - 1] = strides[i] * shape[i];
  return strides;
}

Expr dot(const Shape& index, const Shape& strides) {
  Expr total = 0;
  for (size_t i = index.size(); i-- > 0;) total = total + index[i] * strides[i];
  return total;
}

Shape unflatten(const Expr& position, const Shape& shape) {
  Shape index(shape.size(), 0);
  const auto outermost = std::ranges::find_if(shape, [](const Expr& size) { return size != 1; });
  Expr rest = position;
  for (auto i = std::ssize(shape) - 1; i >= outermost - shape.begin(); --i) {
    index[i] = i == outermost - shape.begin() ? rest : mod(rest, shape[i]);
    rest = floordiv(rest, shape[i]);
  }
  return index;
}

std::vector<int64_t> evaluate(const Shape& shape, const SymbolValues& values) {
  std::vector<int64_t> sizes;
  sizes.reserve(shape.size());
  for (const Expr& size : shape) sizes.push_back(evaluate(size, values));
  return sizes;
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) { return out << '[' << join(shape) << ']'; }
std::ostream& operator<<(std::ostream& out, const Type& type) { return out << type.dtype << type.shape; }

}  // namespace kilnrt
