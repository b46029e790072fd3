// A matmul or a convolution, as the tensor-core kernel sees it.
#pragma once

#include "kilnrt/cuda/codegen/epilogue.h"

namespace kilnrt::cuda {

// Rows of `channels` from a, against [columns, taps, channels] from b. With groups, each share of the
// columns has its own `channels` of a row.
struct Gemm {
  kernel::View a, b;
  std::optional<kernel::View> bias;
  Expr rows, columns, channels, a_pitch, b_pitch;
  Geometry geometry = {};
  int window_axes = 0;  // as TMA is told of them: 0, 2 or 3
  int64_t groups = 1;
  Shape conditions = {};  // that TMA sets
  // With three terms, a and b lie in the workspace as [rows or columns, terms, channels], and these
  // kernels put them there.
  int terms = 1;
  std::vector<kernel::Kernel> preparation = {};
  const kernel::Matmul* narrow = nullptr;  // whose weights are first widened into the workspace, as b
  Expr workspace_bytes = 0;
  bool fast_accumulation = false;

  // Whether sums are to leave the tensor cores often. Those of float8 keep only 14 bits there.
  bool promotes() const { return terms > 1 || (is_float8(a.dtype) && !fast_accumulation); }
  Expr taps() const { return geometry.z.size * geometry.y.size * geometry.x.size; }
};

// Nothing if the step does not suit the kernel.
std::optional<Gemm> as_gemm(const kernel::Step& step, const Setting& setting);

// How far the last window's corner is from the input's last pixel.
Expr upper_corner(const op::Window& window, const Expr& in, const Expr& out);

}  // namespace kilnrt::cuda
