#include "kilnrt/kernel/emitter.h"

#include <algorithm>

namespace kilnrt::kernel {
namespace {

using Kind = Node::Kind;

// Symbolic integers do not wrap around as tensors do, so only modest numbers may become one.
bool is_modest(const Expr& e) {
  constexpr int64_t limit = 1 << 24;
  const auto modest = [](int64_t number) { return number > -limit && number < limit; };
  const std::vector<Expr::Term> terms = e.terms();
  return modest(e.offset()) && terms.size() <= 8 &&
         std::ranges::all_of(terms, [&](const Expr::Term& term) { return modest(term.coefficient); });
}

// Whether rounding the node to `half` would change nothing.
bool fits_half(const std::vector<Node>& nodes, NodeId id, DType half, int depth = 0) {
  const Node& node = nodes[id];
  if (node.kind == Kind::literal) return node.value.to(half) == node.value;
  if (node.kind != Kind::map || depth > 3) return false;
  if (node.fn == Fn::cast) return nodes[node.args[0]].dtype == half;
  const bool picks = node.fn == Fn::abs || node.fn == Fn::neg || node.fn == Fn::min || node.fn == Fn::max;
  return picks &&
         std::ranges::all_of(node.args, [&](NodeId arg) { return fits_half(nodes, arg, half, depth + 1); });
}

// A uint64 is only moved, so back ends need not know it.
DType kernel_type(DType dtype) { return dtype == DType::u64 ? DType::i64 : dtype; }

}  // namespace

NodeId Emitter::add(Node node) {
  node.dtype = kernel_type(node.dtype);
  size_t hash = node.index.hash() + static_cast<size_t>(node.fn) * 31 + node.buffer;
  hash = hash * 1000003 + std::hash<double>{}(node.value.as_double());
  for (const NodeId arg : node.args) hash = hash * 1000003 + arg;
  for (auto [it, end] = by_hash_.equal_range(hash); it != end; ++it) {
    if (nodes_[it->second] == node) return it->second;
  }
  nodes_.push_back(std::move(node));
  return by_hash_.emplace(hash, nodes_.size() - 1)->second;
}

NodeId Emitter::literal(Scalar value, DType dtype) {
  return add({.kind = Kind::literal, .dtype = dtype, .value = value.to(dtype)});
}

NodeId Emitter::index(const Expr& value) {
  if (value.is_constant()) return literal(value.value(), DType::i64);
  return add({.kind = Kind::index, .dtype = DType::i64, .index = value});
}

NodeId Emitter::test(const Expr& value) {
  if (provably_at_most(0, value)) return literal(1, DType::boolean);
  if (provably_less(value, 0)) return literal(0, DType::boolean);
  return add({.kind = Kind::test, .dtype = DType::boolean, .index = value});
}

NodeId Emitter::inside(const Expr& position, const Expr& limit) {
  const NodeId from_start = test(position);
  return both(from_start, test(limit - 1 - position));
}

NodeId Emitter::both(NodeId a, NodeId b) {
  if (a == none || b == none || a == b) return std::max(a, b);
  if (nodes_[a].kind == Kind::literal) return nodes_[a].value.as_int() ? b : a;
  if (nodes_[b].kind == Kind::literal) return nodes_[b].value.as_int() ? a : b;
  return add({.kind = Kind::map, .dtype = DType::boolean, .fn = Fn::bit_and, .args = {a, b}});
}

NodeId Emitter::load(BufferId buffer, DType dtype, const Expr& position, NodeId mask) {
  if (mask != none && nodes_[mask].kind == Kind::literal) {
    if (nodes_[mask].value.as_int() == 0) return literal(0, dtype);
    mask = none;
  }
  return add({.kind = Kind::load, .dtype = dtype, .mask = mask, .buffer = buffer, .index = position});
}

NodeId Emitter::cast(NodeId x, DType to) {
  const Node& node = nodes_[x];
  if (node.dtype == kernel_type(to)) return x;
  if (node.kind == Kind::literal) return literal(node.value, to);
  const bool undoes_widening = node.kind == Kind::map && node.fn == Fn::cast &&
                               nodes_[node.args[0]].dtype == to && arithmetic_type(to) == node.dtype;
  if (undoes_widening) return node.args[0];
  const bool undoes_rounding = node.kind == Kind::map && node.fn == Fn::cast && is_half(node.dtype) &&
                               to == arithmetic_type(node.dtype) && nodes_[node.args[0]].dtype == to &&
                               fits_half(nodes_, node.args[0], node.dtype);
  if (undoes_rounding) return node.args[0];
  return add({.kind = Kind::map, .dtype = to, .fn = Fn::cast, .args = {x}});
}

std::optional<Expr> Emitter::as_index(NodeId id) const {
  const Node& node = nodes_[id];
  if (node.kind == Kind::index) return node.index;
  if (node.kind == Kind::literal && node.dtype == DType::i64) return node.value.as_int();
  return std::nullopt;
}

// Arithmetic on positions stays symbolic, so that a gather by computed positions is a plain load.
NodeId Emitter::fold_indices(Fn fn, const std::vector<NodeId>& args) {
  const auto a = as_index(args.front());
  const auto b = as_index(args.back());
  if (!a || !b || !is_modest(*a) || !is_modest(*b)) return none;
  const bool truncation_is_floor = a->range().min >= 0 && b->range().min >= 1;
  switch (fn) {
    case Fn::neg:
      return index(-*a);
    case Fn::add:
      return index(*a + *b);
    case Fn::sub:
      return index(*a - *b);
    case Fn::mul:
      return symbols_of(*a).size() + symbols_of(*b).size() <= 4 &&
                     a->operands().size() + b->operands().size() <= 4
                 ? index(*a * *b)
                 : none;
    case Fn::div:
      return truncation_is_floor ? index(floordiv(*a, *b)) : none;
    case Fn::rem:
      return truncation_is_floor ? index(mod(*a, *b)) : none;
    case Fn::min:
      return index(min(*a, *b));
    case Fn::max:
      return index(max(*a, *b));
    case Fn::lt:
      return test(*b - *a - 1);
    case Fn::le:
      return test(*b - *a);
    default:
      return none;
  }
}

NodeId Emitter::map(Fn fn, std::vector<NodeId> args, DType dtype) {
  if (fn == Fn::cast) return cast(args[0], dtype);
  if (fn == Fn::select) return select(args[0], args[1], args[2]);
  if (fn == Fn::bit_and && dtype == DType::boolean) return both(args[0], args[1]);
  if (const NodeId folded = fold_indices(fn, args); folded != none) return folded;
  for (NodeId& arg : args) arg = cast(arg, arithmetic_type(nodes_[arg].dtype));
  return cast(add({.kind = Kind::map, .dtype = arithmetic_type(dtype), .fn = fn, .args = std::move(args)}),
              dtype);
}

NodeId Emitter::select(NodeId mask, NodeId if_true, NodeId if_false) {
  if (mask == none || if_true == if_false) return if_true;
  if (nodes_[mask].kind == Kind::literal) return nodes_[mask].value.as_int() ? if_true : if_false;
  return add({.kind = Kind::map,
              .dtype = nodes_[if_true].dtype,
              .fn = Fn::select,
              .args = {mask, if_true, if_false}});
}

NodeId Emitter::fold(Fn fn, NodeId body, Shape axes) {
  const DType dtype = arithmetic_type(nodes_[body].dtype);
  const Kind kind = axes.empty() ? Kind::reduce : Kind::loop;
  return add({.kind = kind, .dtype = dtype, .fn = fn, .args = {cast(body, dtype)}, .axes = std::move(axes)});
}

Expr Emitter::let(NodeId value, const Expr& limit, NodeId mask, BufferId faults, int code) {
  const auto known = as_index(value);
  if (known && provably_at_most(0, *known) && provably_less(*known, limit)) return *known;
  if (mask != none && nodes_[mask].kind == Kind::literal && nodes_[mask].value.as_int() != 0) mask = none;
  for (const Node& node : nodes_) {
    if (node.kind == Kind::let && node.args[0] == value && node.mask == mask &&
        node.index.extent() == limit) {
      return node.index;
    }
  }
  const Expr variable = Expr::variable(limit);
  add({.kind = Kind::let,
       .dtype = DType::i64,
       .args = {value},
       .mask = mask,
       .buffer = faults,
       .index = variable,
       .value = code});
  return variable;
}

std::vector<Store> Emitter::copy(const Kernel& kernel, ExprMap<Expr> replacements,
                                 const std::function<NodeId(const Node&)>& intercept) {
  // The kernel's own variables are made anew where their extents change.
  const auto renew = [&](const Expr& variable) {
    const Expr extent = substitute(variable.extent(), replacements);
    if (extent != variable.extent()) replacements.emplace(variable, Expr::variable(extent));
  };
  for (const Node& node : kernel.nodes) {
    if (node.kind == Kind::let) renew(node.index);
    std::ranges::for_each(node.axes, renew);
  }
  std::vector<NodeId> copies;
  const auto copy_of = [&](NodeId id) { return id == none ? none : copies[id]; };
  for (Node node : kernel.nodes) {
    for (NodeId& arg : node.args) arg = copies[arg];
    for (Expr& axis : node.axes) axis = substitute(axis, replacements);
    node.mask = copy_of(node.mask);
    node.index = substitute(node.index, replacements);
    NodeId id = node.kind == Kind::load && intercept ? intercept(node) : none;
    if (id == none && node.kind == Kind::load) id = load(node.buffer, node.dtype, node.index, node.mask);
    if (node.kind == Kind::index) id = index(node.index);
    if (node.kind == Kind::test) id = test(node.index);
    if (node.kind == Kind::map) id = map(node.fn, node.args, node.dtype);
    copies.push_back(id == none ? add(std::move(node)) : id);
  }
  std::vector<Store> stores = kernel.stores;
  for (Store& store : stores) {
    store = {store.buffer, substitute(store.index, replacements), copies[store.value], copy_of(store.mask),
             store.combine};
  }
  return stores;
}

Kernel Emitter::finish(Shape axes, Shape row, std::vector<Store> stores) const {
  const Kernel whole{{}, {}, nodes_, {}};
  std::vector<bool> needed(nodes_.size());
  for (const Store& store : stores) {
    needed[store.value] = true;
    if (store.mask != none) needed[store.mask] = true;
    for (size_t id = 0; id < nodes_.size(); ++id) {
      if (nodes_[id].kind == Kind::let && depends_on(store.index, nodes_[id].index)) needed[id] = true;
    }
  }
  for (auto id = static_cast<NodeId>(nodes_.size()) - 1; id >= 0; --id) {
    if (!needed[id]) continue;
    for (const NodeId operand : operands_of(whole, id)) needed[operand] = true;
  }
  Kernel kernel{std::move(axes), std::move(row), {}, std::move(stores)};
  std::vector<NodeId> moved(nodes_.size(), none);
  const auto renumber = [&](NodeId& id) { id = id == none ? none : moved[id]; };
  for (size_t id = 0; id < nodes_.size(); ++id) {
    if (!needed[id]) continue;
    moved[id] = static_cast<NodeId>(kernel.nodes.size());
    Node& node = kernel.nodes.emplace_back(nodes_[id]);
    std::ranges::for_each(node.args, renumber);
    renumber(node.mask);
  }
  for (Store& store : kernel.stores) {
    renumber(store.value);
    renumber(store.mask);
  }
  return kernel;
}

}  // namespace kilnrt::kernel
