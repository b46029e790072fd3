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

std::optional<View> strided_view(BufferId buffer, DType dtype, const Expr& position, const Shape& index,
                                 const Shape& sizes) {
  View view{buffer, dtype, position, sizes, {}};
  const auto has_variable = [](const Expr& e) {
    return std::ranges::any_of(symbols_of(e), &Expr::is_variable);
  };
  for (const Expr& axis : index) {
    const auto stride = axis == 0 ? Expr(0) : stride_of(position, axis);
    if (!stride || has_variable(*stride) || stride->range().min < 0) return std::nullopt;
    view.strides.push_back(*stride);
    view.offset = view.offset - *stride * axis;
  }
  return has_variable(view.offset) ? std::nullopt : std::optional(view);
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

bool lies_along_row(const Kernel& kernel) {
  if (kernel.row.empty() || kernel.axes.empty()) return !kernel.row.empty();
  const std::vector<Shape> free = free_axes(kernel);
  int votes = 0;
  for (size_t id = 0; id < kernel.nodes.size(); ++id) {
    const Node& node = kernel.nodes[id];
    if (node.kind != Node::Kind::load) continue;
    const int64_t along = rough_stride(node.index, kernel.row.back());
    const int64_t across = rough_stride(node.index, kernel.axes.back());
    if (along > 0 && across > 0) votes += along <= across ? 1 : -1;
    // A bag's row picks whole rows of a table.
    if (along == 0 && across == 1 && std::ranges::count(free[id], kernel.row.back()) > 0) votes -= 2;
  }
  return votes >= 0;
}

Axes order_of_loads(const std::vector<Node>& nodes, const Shape& index, const std::vector<Buffer>& buffers) {
  std::vector<int64_t> best(index.size());
  std::tuple<int, bool, int64_t> best_claim{};
  const Node* leader = nullptr;
  for (const Node& node : nodes) {
    if (node.kind != Node::Kind::load) continue;
    std::vector<int64_t> strides;
    for (const Expr& axis : index) strides.push_back(rough_stride(node.index, axis));
    const Buffer& buffer = buffers[node.buffer];
    const std::tuple claim(static_cast<int>(std::ssize(strides) - std::ranges::count(strides, 0)),
                           buffer.role == Buffer::Role::temporary, typical(count_of(buffer.type.shape)));
    if (claim > best_claim) std::tie(best, best_claim, leader) = std::tuple(strides, claim, &node);
  }
  // An image's axis that is resampled keeps its place.
  const auto is_used_let = [&](const Node& node) {
    return node.kind == Node::Kind::let && depends_on(leader->index, node.index);
  };
  if (leader != nullptr && index.size() >= 4 && std::ranges::any_of(nodes, is_used_let)) {
    const std::vector<Shape> free = free_axes({{}, {}, nodes, {}});
    for (size_t id = 0; id < nodes.size(); ++id) {
      if (!is_used_let(nodes[id]) || free[id].size() != 1) continue;
      const size_t axis = std::ranges::find(index, free[id][0]) - index.begin();
      if (axis < index.size() && best[axis] == 0) best[axis] = rough_stride(leader->index, nodes[id].index);
    }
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
