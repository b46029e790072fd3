#include "kilnrt/kernel/merge.h"

#include <algorithm>

#include "kilnrt/kernel/recompute.h"

namespace kilnrt::kernel {
namespace {

constexpr size_t most_nodes = 400;
constexpr size_t most_stores = 12;

bool contains(const Shape& axes, const Expr& axis) { return std::ranges::find(axes, axis) != axes.end(); }

bool fit_together(const Kernel& first, const Kernel& second) {
  return first.nodes.size() + second.nodes.size() <= most_nodes &&
         first.stores.size() + second.stores.size() <= most_stores;
}

// The kernel's axes that have more than one point and are not among `used`.
Shape other_axes(const Kernel& kernel, const Shape& used) {
  Shape others = kernel.axes;
  others.insert(others.end(), kernel.row.begin(), kernel.row.end());
  std::erase_if(others, [&](const Expr& axis) { return axis.extent() == 1 || contains(used, axis); });
  return others;
}

void spread(const Expr& position, const Shape& axes, ExprMap<Expr>& replacements) {
  const Shape index = unflatten(position, extents_of(axes));
  for (size_t i = 0; i < axes.size(); ++i) replacements[axes[i]] = index[i];
}

// The guest's axes in terms of the host's, such that the two indices name the same element.
std::optional<ExprMap<Expr>> pair_points(const Kernel& host, const Expr& host_index, const Kernel& guest,
                                         const Expr& guest_index) {
  const auto host_axes = dense_axes(host_index, host);
  const auto guest_axes = dense_axes(guest_index, guest);
  if (!host_axes || !guest_axes || points_of(*host_axes) != points_of(*guest_axes)) return std::nullopt;
  ExprMap<Expr> replacements;
  spread(host_index, *guest_axes, replacements);

  // An index that leaves axes out is one value a row, as a mean is. The guest may span the row or not.
  const Shape host_rest = other_axes(host, *host_axes);
  const Shape guest_rest = other_axes(guest, *guest_axes);
  if (!host_rest.empty() && host_rest != host.row) return std::nullopt;
  if (!guest_rest.empty()) {
    if (points_of(guest_rest) != points_of(host_rest)) return std::nullopt;
    spread(dot(host_rest, dense_strides(extents_of(host_rest))), guest_rest, replacements);
  }
  for (const Expr& axis : guest.axes) replacements.emplace(axis, 0);
  if (guest.row.empty()) return replacements;

  const auto stays_among = [&](const Shape& from, const Shape& to) {
    return std::ranges::all_of(from, [&](const Expr& axis) {
      return std::ranges::all_of(symbols_of(replacements.at(axis)),
                                 [&](const Expr& e) { return !e.is_variable() || contains(to, e); });
    });
  };
  const bool rows_agree = points_of(guest.row) == points_of(host.row) && stays_among(guest.row, host.row) &&
                          stays_among(guest.axes, host.axes);
  return rows_agree ? std::optional(replacements) : std::nullopt;
}

std::optional<Kernel> combine(const Kernel& first, const Kernel& second, bool first_hosts,
                              const ExprMap<Expr>& replacements, bool may_recompute) {
  Emitter code;
  std::vector<Store> stores = code.copy(first, first_hosts ? ExprMap<Expr>{} : replacements);
  bool reads_elsewhere = false;
  const auto forward = [&](const Node& load) {
    for (const Store& store : stores) {
      if (store.buffer == load.buffer && store.index == load.index) {
        return code.select(load.mask, store.value, code.literal(0, load.dtype));
      }
    }
    const auto store = std::ranges::find(stores, load.buffer, &Store::buffer);
    if (store == stores.end()) return none;
    const NodeId neighbour =
        may_recompute && first_hosts ? neighbour_in_row(code, first.row, *store, load) : none;
    reads_elsewhere |= neighbour == none;
    return neighbour;
  };
  const std::vector<Store> later = code.copy(second, first_hosts ? replacements : ExprMap<Expr>{}, forward);
  if (reads_elsewhere) return std::nullopt;
  stores.insert(stores.end(), later.begin(), later.end());
  const Kernel& host = first_hosts ? first : second;
  return code.finish(host.axes, host.row, std::move(stores));
}

// A division of one of the axes by a number that divides its extent, if `e` has any.
std::optional<Expr> even_division(const Expr& e, const Shape& axes) {
  if (e.is_constant() || e.is_symbol()) return std::nullopt;
  Shape parts;
  if (e.kind() == Expr::Kind::sum) {
    for (const Expr::Term& term : e.terms()) parts.push_back(term.factor);
  } else {
    parts = e.operands();
  }
  const bool divides = e.kind() == Expr::Kind::floordiv || e.kind() == Expr::Kind::mod;
  if (divides && contains(axes, parts[0]) && parts[1].is_constant() && parts[1].value() > 1 &&
      provably_multiple(parts[0].extent(), parts[1].value()))
    return e;
  for (const Expr& part : parts) {
    if (auto found = even_division(part, axes)) return found;
  }
  return std::nullopt;
}

}  // namespace

std::optional<Kernel> without_divisions(Kernel kernel, BufferId buffer) {
  for (bool is_split = false;; is_split = true) {
    const auto load = std::ranges::find(kernel.nodes, buffer, &Node::buffer);
    if (load == kernel.nodes.end()) return std::nullopt;
    const auto division = even_division(load->index, kernel.axes);
    if (!division) {
      const bool keeps_runs = is_split && stride_of(load->index, kernel.axes.back()) == 1 &&
                              provably_multiple(kernel.axes.back().extent(), 8);
      return keeps_runs ? std::optional(std::move(kernel)) : std::nullopt;
    }
    const Expr &axis = division->operands()[0], &unit = division->operands()[1];
    const Expr high = Expr::variable(floordiv(axis.extent(), unit)), low = Expr::variable(unit);
    Shape axes = kernel.axes;
    axes.insert(std::ranges::find(axes, axis), high);
    std::ranges::replace(axes, axis, low);
    Emitter code;
    std::vector<Store> stores = code.copy(kernel, {{axis, high * unit + low}});
    kernel = code.finish(std::move(axes), {}, std::move(stores));
  }
}

std::optional<Kernel> merge_into_part(const Kernel& first, const Kernel& second, BufferId whole) {
  const auto store = std::ranges::find(first.stores, whole, &Store::buffer);
  if (!fit_together(first, second) || !second.row.empty() ||
      std::ranges::count(first.stores, whole, &Store::buffer) != 1 || !is_per_element(first, *store))
    return std::nullopt;
  for (const Node& load : second.nodes) {
    if (load.kind != Node::Kind::load || load.buffer != whole || load.mask != none) continue;
    const auto axes = dense_axes(load.index, second);
    if (!axes || !other_axes(second, *axes).empty()) continue;
    ExprMap<Expr> replacements;
    spread(store->index, *axes, replacements);
    for (const Expr& axis : second.axes) replacements.emplace(axis, 0);
    return combine(first, second, true, replacements, true);
  }
  return std::nullopt;
}

std::optional<Kernel> merge_into_scatter(const Kernel& first, const Kernel& second) {
  const Store& store = first.stores[0];
  const auto load = std::ranges::find(second.nodes, store.buffer, &Node::buffer);
  if (!fit_together(first, second) || !first.row.empty() || !second.row.empty() || load == second.nodes.end())
    return std::nullopt;
  const auto pairing = pair_points(second, load->index, first, store.index);
  return pairing ? combine(first, second, false, *pairing, false) : std::nullopt;
}

std::optional<Shape> dense_axes(const Expr& index, const Kernel& kernel) {
  Shape left = other_axes(kernel, {});
  std::erase_if(left, [&](const Expr& axis) { return !depends_on(index, axis); });
  Shape found;
  while (!left.empty()) {
    const Expr stride = points_of(found);
    const auto next =
        std::ranges::find_if(left, [&](const Expr& axis) { return stride_of(index, axis) == stride; });
    if (next == left.end()) return std::nullopt;
    found.insert(found.begin(), *next);
    left.erase(next);
  }
  return index == dot(found, dense_strides(extents_of(found))) ? std::optional(found) : std::nullopt;
}

std::optional<Kernel> merge(const Kernel& first, const Kernel& second, bool keep_axes, bool is_memory_bound) {
  if (!fit_together(first, second)) return std::nullopt;
  if (keep_axes && (!second.row.empty() || has_kind(second, Node::Kind::loop))) return std::nullopt;

  // What `first` stores is the best guide to the pairing; failing that, what both load.
  std::vector<std::pair<BufferId, Expr>> touched;
  for (const Store& store : first.stores) touched.emplace_back(store.buffer, store.index);
  for (const Node& node : first.nodes) {
    if (node.kind != Node::Kind::load) continue;
    if (std::ranges::find(second.stores, node.buffer, &Store::buffer) != second.stores.end())
      return std::nullopt;
    if (!keep_axes) touched.emplace_back(node.buffer, node.index);
  }
  const bool first_hosts = !first.row.empty() || second.row.empty();
  for (const auto& [buffer, index] : touched) {
    for (const Node& load : second.nodes) {
      if (load.kind != Node::Kind::load || load.buffer != buffer) continue;
      const auto pairing = first_hosts ? pair_points(first, index, second, load.index)
                                       : pair_points(second, load.index, first, index);
      if (!pairing) continue;
      if (auto merged = combine(first, second, first_hosts, *pairing, is_memory_bound)) return merged;
    }
  }
  for (size_t i = 0; keep_axes && is_memory_bound && i < first.stores.size(); ++i) {
    const auto split = without_divisions(second, first.stores[i].buffer);
    if (auto merged = split ? merge(first, *split, true, false) : std::nullopt) return merged;
  }
  return std::nullopt;
}

}  // namespace kilnrt::kernel
