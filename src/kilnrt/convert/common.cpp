#include "kilnrt/convert/common.h"

#include <algorithm>
#include <numeric>

namespace kilnrt {

Axes all_axes(int rank) { return last_axes(rank, rank); }

Axes last_axes(int rank, int count) {
  refuse_unless(count >= 0 && count <= rank, "a tensor of rank ", rank, " has no ", count, " axes");
  Axes axes(count);
  std::iota(axes.begin(), axes.end(), rank - count);
  return axes;
}

Shape sub_shape(const Shape& shape, int begin, std::optional<int> end) {
  const auto rank = static_cast<int>(shape.size());
  const auto place = [rank](int i) { return std::clamp(i < 0 ? i + rank : i, 0, rank); };
  return {shape.begin() + place(begin), shape.begin() + std::max(place(begin), place(end.value_or(rank)))};
}

Shape operator+(Shape a, const Shape& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

Shape per_axis(const Call& c, Call::Name name, int rank, const Shape& fallback) {
  Shape values = c.sizes(name, fallback);
  if (values.empty()) values = fallback;
  if (values.size() == 1) return Shape(rank, values[0]);
  refuse_unless(values.size() == rank, "argument '", name, "' must have 1 or ", rank, " entries");
  return values;
}

Expr choose(const Expr& condition, const Expr& if_true, const Expr& if_false) {
  return if_false + condition * (if_true - if_false);
}

Value flatten(Value x) { return reshape(x, {count_of(x.shape())}); }

Value pick(Value x, int axis, const Expr& index) { return squeeze(slice(x, axis, index, 1), axis); }

Value per_channel(Value x, int rank) {
  Shape shape(std::max(rank - 1, 1), 1);
  shape[0] = count_of(x.shape());
  return reshape(x, shape);
}

Value full_like(Value x, Scalar value) {
  return full(x.network(), value.to(x.dtype()), x.dtype(), x.shape());
}

Value is_nan(Value x) { return ne(x, x); }

Value wrap_indices(Value index, const Expr& size) {
  const Value wide = cast(index, DType::i64);
  return select(lt(wide, 0), wide + size_value(index.network(), size), wide);
}

Expr size_from(Value x, Range range) {
  Expr symbol = Expr::symbol(str("n", x->id), range);
  bind_size(symbol, cast(x, DType::i64));
  return symbol;
}

}  // namespace kilnrt
