#include "kilnrt/kernel/recompute.h"

#include <algorithm>
#include <map>

#include "kilnrt/kernel/merge.h"

namespace kilnrt::kernel {
namespace {

using Kind = Node::Kind;

constexpr int64_t longest_row = 512;
constexpr size_t most_repeated_nodes = 24;

// Whether the mask may hold there. Only its tests of the row's axis are heeded.
bool may_hold(const Emitter& code, NodeId mask, const Expr& axis, int64_t place) {
  if (mask == none) return true;
  const Node& node = code[mask];
  if (node.kind == Kind::map && node.fn == Fn::bit_and)
    return may_hold(code, node.args[0], axis, place) && may_hold(code, node.args[1], axis, place);
  return node.kind != Kind::test || symbols_of(node.index) != Shape{axis} ||
         evaluate(node.index, {{axis, place}}) >= 0;
}

bool stays_in_row(const Emitter& code, const Expr& position, NodeId mask, const Expr& axis) {
  if (!position.is_constant() && symbols_of(position) != Shape{axis}) return false;
  const int64_t length = axis.extent().value();
  for (int64_t place = 0; place < length; ++place) {
    const int64_t there = evaluate(position, {{axis, place}});
    if ((there < 0 || there >= length) && may_hold(code, mask, axis, place)) return false;
  }
  return true;
}

}  // namespace

NodeId neighbour_in_row(Emitter& code, const Shape& row, const Store& store, const Node& load) {
  if (row.size() != 1 || !row[0].extent().is_constant() || row[0].extent().value() > longest_row) return none;
  const Expr& axis = row[0];
  const Expr position = load.index - store.index + axis;
  if (stride_of(store.index, axis) != 1 || !stays_in_row(code, position, load.mask, axis)) return none;

  const std::vector<Shape> free = free_axes({{}, row, code.nodes(), {}});
  std::map<NodeId, NodeId> moved;
  bool is_cheap = true;
  const std::function<NodeId(NodeId)> move = [&](NodeId id) {
    if (id == none || !is_cheap || std::ranges::count(free[id], axis) == 0) return id;
    if (const auto known = moved.find(id); known != moved.end()) return known->second;
    Node node = code[id];
    for (NodeId& arg : node.args) arg = move(arg);
    const NodeId mask = move(node.mask);
    const Expr index = substitute(node.index, {{axis, position}});
    is_cheap &= moved.size() < most_repeated_nodes;
    if (node.kind == Kind::map && is_cheap) return moved[id] = code.map(node.fn, node.args, node.dtype);

    is_cheap &= node.kind != Kind::loop && node.kind != Kind::let &&
                std::ranges::none_of(code.nodes(), [&](const Node& let) {
                  return let.kind == Kind::let && depends_on(node.index, let.index);
                });
    if (!is_cheap) return id;
    if (node.kind == Kind::load)
      return moved[id] = code.load(node.buffer, node.dtype, index, code.both(mask, load.mask));
    return moved[id] = node.kind == Kind::test ? code.test(index) : code.index(index);
  };
  const NodeId value = move(store.value);
  return is_cheap ? code.select(load.mask, value, code.literal(0, load.dtype)) : none;
}

std::optional<Kernel> sink_rows(const Kernel& first, const Kernel& second) {
  if (first.row.empty() || !second.row.empty() || second.axes.empty() || has_kind(first, Kind::let) ||
      has_kind(first, Kind::loop) || has_kind(second, Kind::let) || has_kind(second, Kind::loop))
    return std::nullopt;
  const Kernel source = coalesce(first);
  const Expr& column = second.axes.back();
  const Shape outer(second.axes.begin(), second.axes.end() - 1);
  if (source.row.size() != 1 || source.row[0].extent() != column.extent() ||
      !provably_at_most(2 * points_of(outer), 3 * points_of(source.axes)))
    return std::nullopt;
  if (std::ranges::any_of(second.stores,
                          [&](const Store& store) { return !depends_on(store.index, column); }))
    return std::nullopt;

  // Every load names a row of `first`, and equal rows share their nodes.
  Emitter code;
  bool fits = true;
  const auto recompute = [&](const Node& load) {
    const auto store = std::ranges::find(source.stores, load.buffer, &Store::buffer);
    if (store == source.stores.end() || !fits) return none;
    const auto axes = dense_axes(store->index, source);
    Shape wanted = source.axes;
    if (is_per_element(source, *store)) wanted.push_back(source.row[0]);
    fits = axes == wanted && std::ranges::count(source.stores, load.buffer, &Store::buffer) == 1 &&
           (load.mask == none ||
            std::ranges::count(free_axes({{}, {}, code.nodes(), {}})[load.mask], column) == 0);
    if (!fits) return none;
    const Shape point = unflatten(load.index, extents_of(wanted));
    ExprMap<Expr> replacements = {{source.row[0], column}};
    for (size_t i = 0; i < wanted.size(); ++i) {
      fits &= i < source.axes.size() ? !depends_on(point[i], column) : point[i] == column;
      replacements[wanted[i]] = point[i];
    }
    if (!fits) return none;
    const auto masked = [&](const Node& inner) {
      return code.load(inner.buffer, inner.dtype, inner.index, code.both(inner.mask, load.mask));
    };
    const NodeId value = code.copy(source, replacements, masked)[store - source.stores.begin()].value;
    return code.select(load.mask, value, code.literal(0, load.dtype));
  };
  std::vector<Store> stores = code.copy(second, {}, recompute);
  if (!fits) return std::nullopt;
  Kernel merged = code.finish(outer, {column}, std::move(stores));
  const auto reductions = [](const Kernel& kernel) {
    return std::ranges::count(kernel.nodes, Kind::reduce, &Node::kind);
  };
  return reductions(merged) <= reductions(source) ? std::optional(std::move(merged)) : std::nullopt;
}

}  // namespace kilnrt::kernel
