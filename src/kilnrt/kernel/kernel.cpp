#include "kilnrt/kernel/kernel.h"

#include <algorithm>

#include "kilnrt/base/error.h"
#include "kilnrt/kernel/emitter.h"

namespace kilnrt::kernel {
namespace {

using Kind = Node::Kind;

bool contains(const Shape& axes, const Expr& axis) { return std::ranges::find(axes, axis) != axes.end(); }

// Whether every index steps over `outer` as it would over a whole run of `inner`.
bool run_together(const Kernel& kernel, const Expr& outer, const Expr& inner) {
  const auto agrees = [&](const Expr& index) {
    const auto outer_stride = stride_of(index, outer);
    const auto inner_stride = stride_of(index, inner);
    return outer_stride && inner_stride && *outer_stride == *inner_stride * inner.extent();
  };
  return std::ranges::all_of(kernel.nodes, agrees, &Node::index) &&
         std::ranges::all_of(kernel.stores, agrees, &Store::index);
}

Shape coalesce_axes(const Kernel& kernel, const Shape& axes, ExprMap<Expr>& replacements) {
  std::vector<Shape> runs;
  for (const Expr& axis : axes) {
    if (runs.empty() || !run_together(kernel, runs.back().back(), axis)) runs.emplace_back();
    runs.back().push_back(axis);
  }
  Shape joined;
  for (const Shape& run : runs) {
    joined.push_back(run.size() == 1 ? run[0] : Expr::variable(points_of(run)));
    if (run.size() == 1) continue;
    // The indices are linear in the run, so its innermost axis can stand for all of it.
    for (const Expr& axis : run) replacements[axis] = axis == run.back() ? joined.back() : 0;
  }
  return joined;
}

}  // namespace

Shape extents_of(const Shape& axes) {
  Shape extents;
  for (const Expr& axis : axes) extents.push_back(axis.extent());
  return extents;
}

bool has_kind(const Kernel& kernel, Node::Kind kind) {
  return std::ranges::find(kernel.nodes, kind, &Node::kind) != kernel.nodes.end();
}

std::vector<NodeId> operands_of(const Kernel& kernel, NodeId id) {
  const Node& node = kernel.nodes[id];
  std::vector<NodeId> operands = node.args;
  if (node.mask != none) operands.push_back(node.mask);
  if (node.index.is_constant()) return operands;
  for (NodeId other = 0; other < id; ++other) {
    const Node& let = kernel.nodes[other];
    if (let.kind == Kind::let && depends_on(node.index, let.index)) operands.push_back(other);
  }
  return operands;
}

std::vector<Shape> free_axes(const Kernel& kernel) {
  std::vector<Shape> result;
  Shape lets;
  for (NodeId id = 0; id < std::ssize(kernel.nodes); ++id) {
    const Node& node = kernel.nodes[id];
    if (node.kind == Kind::let) lets.push_back(node.index);
    Shape found = symbols_of(node.index);
    for (const NodeId operand : operands_of(kernel, id)) {
      found.insert(found.end(), result[operand].begin(), result[operand].end());
    }
    const Shape& bound = node.kind == Kind::reduce ? kernel.row : node.axes;
    std::erase_if(found,
                  [&](const Expr& e) { return !e.is_variable() || contains(lets, e) || contains(bound, e); });
    std::ranges::sort(found, ExprOrder{});
    found.erase(std::unique(found.begin(), found.end()), found.end());
    result.push_back(std::move(found));
  }
  return result;
}

bool is_per_element(const Kernel& kernel, const Store& store) {
  return std::ranges::any_of(kernel.row, [&](const Expr& axis) { return depends_on(store.index, axis); });
}

Kernel substitute(const Kernel& kernel, const ExprMap<Expr>& replacements) {
  ExprMap<Expr> all = replacements;
  const auto remaining = [&](const Shape& axes) {
    Shape kept;
    for (const Expr& axis : axes) {
      if (replacements.contains(axis)) continue;
      const Expr extent = kilnrt::substitute(axis.extent(), replacements);
      kept.push_back(extent == axis.extent() ? axis : all[axis] = Expr::variable(extent));
    }
    return kept;
  };
  Shape axes = remaining(kernel.axes);
  Shape row = remaining(kernel.row);
  Emitter emitter;
  std::vector<Store> stores = emitter.copy(kernel, all);
  return emitter.finish(std::move(axes), std::move(row), std::move(stores));
}

Kernel specialize(const Kernel& kernel, const SymbolValues& sizes) {
  return sizes.empty() ? kernel : substitute(kernel, {sizes.begin(), sizes.end()});
}

Kernel coalesce(const Kernel& kernel) {
  ExprMap<Expr> replacements;
  for (const Shape* axes : {&kernel.axes, &kernel.row}) {
    for (const Expr& axis : *axes) {
      if (axis.extent() == 1) replacements[axis] = 0;
    }
  }
  Kernel result = replacements.empty() ? kernel : substitute(kernel, replacements);
  replacements.clear();
  Shape axes = coalesce_axes(result, result.axes, replacements);
  Shape row = coalesce_axes(result, result.row, replacements);
  if (!replacements.empty()) result = substitute(result, replacements);
  result.axes = std::move(axes);
  result.row = std::move(row);
  return result;
}

void verify(const Kernel& kernel) {
  const auto expect = [&](bool holds, const char* problem) {
    if (!holds) fail("malformed kernel: ", problem, "\n", kernel);
  };
  for (NodeId id = 0; id < std::ssize(kernel.nodes); ++id) {
    const Node& node = kernel.nodes[id];
    for (const NodeId operand : operands_of(kernel, id))
      expect(operand >= 0 && operand < id, "a node is out of order");
    expect(node.mask == none || kernel.nodes[node.mask].dtype == DType::boolean, "a mask is not bool");
    if (node.kind != Kind::map) continue;
    expect(std::ssize(node.args) == operand_count(node.fn), "a function has the wrong number of operands");
    expect(accepts(node.fn, kernel.nodes[node.args.back()].dtype),
           "a function has the wrong type of operand");
  }
  const std::vector<Shape> free = free_axes(kernel);
  for (const Store& store : kernel.stores) {
    for (const Expr& axis : free[store.value]) {
      expect(contains(kernel.axes, axis) || (contains(kernel.row, axis) && is_per_element(kernel, store)),
             "a stored value depends on an axis that the store does not run over");
    }
    for (const Node& node : kernel.nodes) {
      expect(node.kind != Kind::load || node.buffer != store.buffer || store.buffer == none,
             "it loads what it stores");
    }
  }
}

std::ostream& operator<<(std::ostream& out, const Kernel& kernel) {
  const auto ranges = [](const Shape& axes) {
    std::string text;
    for (const Expr& axis : axes) text += str(" ", axis, "<", axis.extent());
    return text;
  };
  const auto masked = [](NodeId mask) { return mask == none ? "" : str(" if v", mask); };
  constexpr const char* kinds[] = {"literal", "index", "test", "load", "map", "reduce", "loop", "let"};
  out << "kernel" << ranges(kernel.axes) << (kernel.row.empty() ? "" : " row") << ranges(kernel.row) << '\n';
  for (size_t id = 0; id < kernel.nodes.size(); ++id) {
    const Node& node = kernel.nodes[id];
    out << "    v" << id << ": " << node.dtype << " = " << kinds[static_cast<int>(node.kind)] << ' ';
    if (node.kind == Kind::literal) {
      out << node.value;
    } else if (node.kind == Kind::load) {
      out << 'b' << node.buffer << '[' << node.index << ']';
    } else if (node.args.empty() || node.kind == Kind::let) {
      out << node.index;
    } else {
      out << name_of(node.fn) << ranges(node.axes);
    }
    for (const NodeId arg : node.args) out << " v" << arg;
    out << masked(node.mask) << '\n';
  }
  for (const Store& store : kernel.stores) {
    out << "    b" << store.buffer << '[' << store.index << "] "
        << (store.combine ? name_of(*store.combine) : "") << "= v" << store.value << masked(store.mask)
        << '\n';
  }
  return out;
}

}  // namespace kilnrt::kernel
