#include "kilnrt/cuda/kernels/loops/geometry.h"

#include <algorithm>
#include <bit>

#include "kilnrt/kernel/layout.h"

namespace kilnrt::cuda {
namespace {

using kernel::Kernel;
using kernel::Node;
using Kind = Node::Kind;

int power_of_two(int64_t at_least, int most) {
  return static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(at_least, 1, most)));
}

// Enough lanes to move 16 bytes of the narrowest type that is contiguous along `axis`, up to eight.
int widest_run(const Kernel& kernel, const Expr& axis) {
  int bytes = 16;
  for (const Node& node : kernel.nodes) {
    if (node.kind == Kind::load && stride_of(node.index, axis) == 1)
      bytes = std::min(bytes, size_of(node.dtype));
  }
  for (const kernel::Store& store : kernel.stores) {
    if (stride_of(store.index, axis) == 1) bytes = std::min(bytes, size_of(kernel.nodes[store.value].dtype));
  }
  int width = std::min(16 / bytes, 8);
  while (!provably_multiple(axis.extent(), width)) width /= 2;
  return width;
}

// Eight neighbouring threads read one cache line, unless that makes the block too large.
int threads_across_rows(int parts) { return std::max(4 * parts, std::clamp(8 * parts, 128, 512)); }

// `busy` threads are enough to hide latency.
Geometry geometry_for(const Kernel& kernel, int64_t busy, const Setting& setting) {
  Geometry g{.along_row = lies_along_row(kernel)};
  const Shape& laned = g.along_row ? kernel.row : kernel.axes;
  g.width = laned.empty() ? 1 : widest_run(kernel, laned.back());
  const int64_t rows = setting(kernel::points_of(kernel.axes));
  const int64_t length = setting(kernel::points_of(kernel.row));
  if (g.along_row) {
    const int64_t runs = length / g.width;
    const int64_t runs_each = std::clamp<int64_t>(rows * runs / busy, 1, 4);
    g.parts = power_of_two((runs + runs_each - 1) / runs_each, 1024);
    g.threads = std::max(g.parts, rows * g.parts > busy ? 128 : 64);
    return g;
  }
  const bool is_long = has_kind(kernel, Kind::loop) || kernel.nodes.size() > 24;
  while (g.width > 2 && (is_long || length > 1) && rows * std::min<int64_t>(length, 32) / g.width < busy)
    g.width /= 2;
  if (length > 1) {
    const int most = rows <= 128 && length >= 1024 ? 256 : 128;
    g.parts = power_of_two(std::min(length / 2, 4 * busy * g.width / std::max<int64_t>(rows, 1)), most);
    g.threads = threads_across_rows(g.parts);
  }
  return g;
}

}  // namespace

bool is_large(const Kernel& kernel, const Setting& setting) {
  return setting.wants_all ||
         setting(kernel::points_of(kernel.axes)) * setting(kernel::points_of(kernel.row)) >= 1 << 20;
}

Geometry choose_geometry(const Kernel& kernel, const Setting& setting) {
  return geometry_for(kernel, 256 * int64_t{setting.gpu.sms}, setting);
}

std::vector<Geometry> geometries_for(const Kernel& kernel, const Setting& setting) {
  const Geometry guess = choose_geometry(kernel, setting);
  std::vector<Geometry> geometries = {guess};
  if (!is_large(kernel, setting) || kernel.stores[0].mask != kernel::none) return geometries;
  const auto is_strided = [&](const Node& node) {
    return node.kind == Kind::load && !kernel.axes.empty() && depends_on(node.index, kernel.axes.back()) &&
           stride_of(node.index, kernel.axes.back()) != 1;
  };
  const bool width_is_open =
      kernel.row.empty() && (has_kind(kernel, Kind::loop) || std::ranges::any_of(kernel.nodes, is_strided));
  for (int width = guess.width / 2; width >= (has_kind(kernel, Kind::loop) ? 1 : 4) && width_is_open;
       width /= 2)
    geometries.push_back({width, 1, guess.threads});
  // With all of a short axis in one thread, divisions of its index are done by the compiler.
  for (const int width : {16, 32}) {
    if (width_is_open && kernel.axes.back().extent() == width)
      geometries.push_back({width, 1, guess.threads});
  }
  for (const int parts : {guess.parts / 2, guess.parts / 4, guess.parts * 2}) {
    if (guess.along_row || kernel.row.empty() || parts < 1 || parts > 128) continue;
    geometries.push_back({guess.width, parts, threads_across_rows(parts)});
  }
  return geometries;
}

Geometry geometry_in_block(const Kernel& kernel, int threads, const Setting& setting) {
  Geometry g = geometry_for(kernel, threads, setting);
  g.parts = g.along_row ? std::min(g.parts, threads) : 1;
  g.threads = threads;
  return g;
}

int64_t threads_wanted(const Kernel& kernel, const Geometry& g, const Setting& setting) {
  return setting(kernel::points_of(kernel.axes)) / (g.along_row ? 1 : g.width) * g.parts;
}

int64_t kept_rounds(const Kernel& kernel, const Geometry& g, const Setting& setting) {
  const int64_t each_round = int64_t{g.parts} * (g.along_row ? g.width : 1);
  int64_t rounds = (setting(kernel::points_of(kernel.row)) + each_round - 1) / each_round;
  if (!is_static(kernel::extents_of(kernel.row))) rounds = power_of_two(rounds, 1 << 20);
  return rounds * g.width <= 32 ? rounds : 0;
}

}  // namespace kilnrt::cuda
