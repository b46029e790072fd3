#include "kilnrt/cpu/epilogue.h"

#include "kilnrt/cpu/pipeline.h"

namespace kilnrt::cpu {
namespace {

using kernel::Kernel;
using kernel::Node;
using kernel::none;

Kernel as_matrix(const Kernel& kernel) {
  const Shape leading(kernel.axes.begin(), kernel.axes.end() - 1);
  const Shape extents = kernel::extents_of(leading);
  const Expr row = Expr::variable(count_of(extents));
  const Shape index = unflatten(row, extents);
  ExprMap<Expr> replacements;
  for (size_t i = 0; i < leading.size(); ++i) replacements.emplace(leading[i], index[i]);
  Kernel result = substitute(kernel, replacements);
  result.axes = {row, kernel.axes.back()};
  return result;
}

// Has the kernel read float32 sums from the block, and round them, in place of reading `out`.
Kernel reading_block(Kernel kernel, const kernel::View& out, int64_t pitch) {
  const Node sum = {.kind = Node::Kind::load,
                    .dtype = DType::f32,
                    .buffer = product_block,
                    .index = kernel.axes[0] * pitch + kernel.axes[1]};
  for (Node& node : kernel.nodes) {
    for (kernel::NodeId& arg : node.args) ++arg;
    if (node.mask != none) ++node.mask;
    if (node.kind == Node::Kind::load && node.buffer == out.buffer)
      node = {Node::Kind::map, out.dtype, Fn::cast, {0}};
  }
  for (kernel::Store& store : kernel.stores) {
    ++store.value;
    if (store.mask != none) ++store.mask;
  }
  kernel.nodes.insert(kernel.nodes.begin(), sum);
  return kernel;
}

}  // namespace

Epilogue::Epilogue(const kernel::View& out, const std::optional<Kernel>& kernel, int64_t pitch)
    : pitch_(pitch) {
  const Kernel matrix = reading_block(as_matrix(kernel ? *kernel : copy_kernel(out, out)), out, pitch);
  const int64_t width = std::min<int64_t>({pitch, 256, matrix.axes[1].extent().value()});
  const Tiling tiling = {.x = 1, .y = 0, .width = width, .height = std::max<int64_t>(1024 / width, 4)};
  program_ = compile_tiles(matrix, Dependence(matrix), tiling, Schedule::boxes);
}

void Epilogue::run(const Context& context, char* scratch, const float* block, int64_t row, int64_t rows,
                   int64_t column, int64_t columns) const {
  run_box(program_, context, scratch, {{row, column}, {row + rows, column + columns}},
          block - row * pitch_ - column);
}

}  // namespace kilnrt::cpu
