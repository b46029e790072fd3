#include "kilnrt/kernel/layout.h"

#include <algorithm>

#include "kilnrt/kernel/placement.h"

namespace kilnrt::kernel {
namespace {

// Sizes that are not known yet count as a middling one; variables are 0.
SymbolValues typical_values(const Expr& e) {
  SymbolValues values;
  for (const Expr& symbol : symbols_of(e)) {
    values[symbol] =
        symbol.is_variable() ? 0 : std::clamp<int64_t>(32, symbol.range().min, symbol.range().max);
  }
  return values;
}

int64_t typical(const Expr& e) { return evaluate(e, typical_values(e)); }

// Sorts the axes that have a stride, and leaves the others where they are.
Axes order_by(const std::vector<int64_t>& strides) {
  Axes order = row_major(static_cast<int>(strides.size()));
  Axes moving = order;
  std::erase_if(moving, [&](int axis) { return strides[axis] == 0; });
  Axes sorted = moving;
  std::ranges::stable_sort(sorted, std::greater{}, [&](int axis) { return strides[axis]; });
  for (size_t i = 0; i < moving.size(); ++i) order[moving[i]] = sorted[i];
  return order;
}

}  // namespace

View dense_view(BufferId buffer, const Type& type, const Axes& order) {
  View view{buffer, type.dtype, 0, type.shape, Shape(type.shape.size())};
  Expr stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    view.strides[*axis] = stride;
    stride = stride * type.shape[*axis];
  }
  return view;
}

bool is_dense_in(const View& view, const Axes& order) {
  const Shape dense = dense_view(view.buffer, {view.dtype, view.sizes}, order).strides;
  return std::ranges::all_of(order, [&](int i) { return view.sizes[i] == 1 || view.strides[i] == dense[i]; });
}

bool is_matrix(const View& view) {
  const size_t last = view.sizes.size() - 1;
  const auto runs_along = [&](size_t inner, size_t outer) {
    if (view.sizes[inner] == 1) return view.sizes[outer] == 1;
    return view.strides[inner] == 1 &&
           (view.sizes[outer] == 1 || provably_at_most(view.sizes[inner], view.strides[outer]));
  };
  return runs_along(last, last - 1) || runs_along(last - 1, last);
}

int64_t rough_stride(const Expr& position, const Expr& axis) {
  if (!axis.is_symbol() || !depends_on(position, axis)) return 0;
  SymbolValues values = typical_values(position);
  const int64_t start = evaluate(position, values);
  // Upsampling moves only every few steps.
  for (values[axis] = 1; values[axis] < 1024; values[axis] *= 2) {
    if (const int64_t moved = evaluate(position, values) - start) return std::abs(moved);
  }
  return 0;
}

Axes order_of_loads(const std::vector<Node>& nodes, const Shape& index, const std::vector<Buffer>& buffers) {
  std::vector<int64_t> best(index.size());
  std::tuple<int, bool, int64_t> best_claim{};
  for (const Node& node : nodes) {
    if (node.kind != Node::Kind::load) continue;
    std::vector<int64_t> strides;
    for (const Expr& axis : index) strides.push_back(rough_stride(node.index, axis));
    const Buffer& buffer = buffers[node.buffer];
    const std::tuple claim(static_cast<int>(std::ssize(strides) - std::ranges::count(strides, 0)),
                           buffer.role == Buffer::Role::temporary, typical(count_of(buffer.type.shape)));
    if (claim > best_claim) std::tie(best, best_claim) = std::tie(strides, claim);
  }
  return order_by(best);
}

Shape axes_in(const Shape& index, const Axes& order) {
  Shape axes;
  for (const int axis : order) {
    if (index[axis].is_symbol()) axes.push_back(index[axis]);
  }
  return axes;
}

Axes order_of(const View& view) {
  std::vector<int64_t> strides;
  for (const Expr& stride : view.strides) strides.push_back(typical(stride));
  return order_by(strides);
}

}  // namespace kilnrt::kernel
