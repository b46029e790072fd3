#include "kilnrt/kernel/slices.h"

#include <algorithm>
#include <utility>

#include "kilnrt/kernel/emitter.h"

namespace kilnrt::kernel {
namespace {

// Adds expressions that are at least 0 wherever the mask holds.
void collect_tests(const Kernel& kernel, NodeId mask, Shape& tests) {
  if (mask == none) return;
  const Node& node = kernel.nodes[mask];
  if (node.kind == Node::Kind::test) tests.push_back(node.index);
  if (node.kind != Node::Kind::map || node.fn != Fn::bit_and) return;
  for (const NodeId arg : node.args) collect_tests(kernel, arg, tests);
}

// Adding a multiple of a test cannot lower `e`, and cancels the terms that the test bounds.
int64_t upper_bound(Expr e, const Shape& tests) {
  for (const Expr& test : tests) {
    for (const Expr::Term& bounded : test.terms()) {
      for (const Expr::Term& own : e.terms()) {
        const int64_t times = own.factor == bounded.factor ? -own.coefficient / bounded.coefficient : 0;
        if (times > 0 && (e + test * times).range().max < e.range().max) e = e + test * times;
      }
    }
  }
  return e.range().max;
}

Kernel with_slice(const Kernel& kernel, const ExprMap<Expr>& outer, const Expr& slice) {
  Kernel sliced = substitute(kernel, outer);
  sliced.axes.insert(sliced.axes.begin(), slice);
  return sliced;
}

}  // namespace

Kernel slice_axes(const Kernel& reader, size_t count, const Expr& slice) {
  const Shape outer(reader.axes.begin(), reader.axes.begin() + static_cast<ptrdiff_t>(count));
  const Shape index = unflatten(slice, extents_of(outer));
  ExprMap<Expr> replacements;
  for (size_t i = 0; i < count; ++i) replacements[outer[i]] = index[i];
  return with_slice(reader, replacements, slice);
}

std::optional<Kernel> read_from_plane(const Kernel& reader, BufferId buffer, int64_t plane) {
  Kernel result = reader;
  for (Node& node : result.nodes) {
    if (node.kind != Node::Kind::load || node.buffer != buffer) continue;
    node.index = node.index - reader.axes[0] * plane;
    Shape tests;
    collect_tests(reader, node.mask, tests);
    if (upper_bound(node.index, tests) >= plane || upper_bound(-node.index, tests) > 0) return std::nullopt;
  }
  return result;
}

std::optional<Link> write_to_plane(const Kernel& writer, size_t store, const Expr& slice, int64_t plane) {
  Kernel part = writer;
  part.stores = {writer.stores[store]};
  Expr& inner = part.stores[0].index;
  std::vector<std::pair<int64_t, Expr>> outer;  // with their strides, in planes
  for (const Expr& axis : writer.axes) {
    const std::optional<Expr> stride = stride_of(inner, axis);
    if (!stride || !provably_at_most(plane, *stride) || !stride->is_constant() ||
        stride->value() % plane != 0)
      continue;
    outer.emplace_back(stride->value() / plane, axis);
    inner = inner - axis * *stride;
  }
  const int64_t first = inner.range().min / plane;
  inner = inner - first * plane;
  if (inner.range().min < 0 || inner.range().max >= plane) return std::nullopt;

  // Reads the outer axes off the slice's number as digits. A slice with no such digits is another writer's.
  std::ranges::sort(outer, std::greater(), &std::pair<int64_t, Expr>::first);
  Expr rest = slice - first;
  Expr guard = less(-1, rest);
  rest = max(rest, 0);
  ExprMap<Expr> digits;
  int64_t room = INT64_MAX;
  for (const auto& [stride, axis] : outer) {
    if (stride * axis.extent().value() > std::exchange(room, stride)) return std::nullopt;
    const Expr digit = floordiv(rest, stride);
    guard = min(guard, less(digit, axis.extent()));
    digits[axis] = digit;
    rest = mod(rest, stride);
  }
  return Link{{.work = with_slice(part, digits, slice)}, min(guard, equal(rest, 0))};
}

}  // namespace kilnrt::kernel
