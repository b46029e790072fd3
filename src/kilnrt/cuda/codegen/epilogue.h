// The work that follows a product, in the forms that generated kernels and libraries take it.
#pragma once

#include "kilnrt/cuda/codegen/source.h"

namespace kilnrt::cuda {

// The step's epilogue over two axes, rows and columns: the pixels of a convolution, and all the leading
// axes of a matmul, are rows. A step without one gets a copy to its `out`. Either way, the loads of
// `product` are where the product comes in, from a dense matrix.
kernel::Kernel epilogue_of(const kernel::Step& step, kernel::BufferId product);

// The same, for a product that is still without its bias.
kernel::Kernel epilogue_with_bias(const kernel::Step& step, kernel::BufferId product);

// Defines, for runs of `width` columns:
//   struct Operands, and fetch_operands(p, row, column, operands), which starts the epilogue's own loads
//   run_epilogue(p, row, column, pack, operands), which does the rest
// If a thread `holds_columns` over several rows, what those share is in struct Columns instead, which comes
// from fetch_columns(p, column, columns) and is run_epilogue's last argument.
void write_epilogue(Source& source, const kernel::Step& step, int width, bool holds_columns = false);

// relu(product + addend), with either part optional: all that libraries do exactly as PyTorch.
struct SimpleEpilogue {
  std::optional<kernel::View> addend;  // [rows, columns], as `out`
  bool relu = false;
  kernel::View out;
};

std::optional<SimpleEpilogue> as_simple_epilogue(const kernel::Step& step);

// A convolution's geometry with exactly three spatial axes, of which it has the last.
struct Geometry {
  op::Window z, y, x;
  Expr images = 1, in_z = 1, in_y = 1, in_x = 1, out_z = 1, out_y = 1, out_x = 1;
};

Geometry geometry_of(const kernel::Convolution& convolution);
void define_windows(Source& source, const Geometry& geometry);

}  // namespace kilnrt::cuda
