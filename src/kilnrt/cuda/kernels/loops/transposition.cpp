#include "kilnrt/cuda/kernels/loops/transposition.h"

#include <algorithm>

#include "kilnrt/kernel/emitter.h"

namespace kilnrt::cuda {
namespace {

using kernel::Kernel;
using kernel::Node;

std::optional<Expr> contiguous_axis(const Kernel& kernel, const Expr& index) {
  const auto axis =
      std::ranges::find_if(kernel.axes, [&](const Expr& e) { return stride_of(index, e) == 1; });
  return axis == kernel.axes.end() ? std::nullopt : std::optional(*axis);
}

}  // namespace

std::optional<Kernel> in_tiles(const Kernel& kernel) {
  if (!kernel.row.empty() || kernel.stores[0].mask != kernel::none) return std::nullopt;
  const auto written = contiguous_axis(kernel, kernel.stores[0].index);
  if (!written) return std::nullopt;
  std::optional<Expr> read;
  for (const Node& node : kernel.nodes) {
    if (node.kind == Node::Kind::loop) return std::nullopt;
    if (node.kind != Node::Kind::load || !depends_on(node.index, *written)) continue;
    if (const auto axis = contiguous_axis(kernel, node.index); axis && axis != written) read = axis;
  }
  const int bytes = size_of(kernel.nodes[kernel.stores[0].value].dtype);
  int64_t run = 64 / bytes;
  while (!provably_multiple(written->extent(), run)) run /= 2;
  if (!read || run * bytes < 16) return std::nullopt;

  const Expr outer = Expr::variable(floordiv(written->extent(), run));
  const Expr inner = Expr::variable(run);
  Shape axes = kernel.axes;
  std::ranges::replace(axes, *written, outer);
  std::erase(axes, *read);
  axes.insert(axes.end(), {*read, inner});
  kernel::Emitter code;
  std::vector<kernel::Store> stores = code.copy(kernel, {{*written, outer * run + inner}});
  return code.finish(std::move(axes), {}, std::move(stores));
}

}  // namespace kilnrt::cuda
