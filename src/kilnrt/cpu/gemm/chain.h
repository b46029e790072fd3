// Compiles an epilogue to links, which keep its values in registers where a tile program would store each.
#pragma once

#include "kilnrt/cpu/simd/links.h"
#include "kilnrt/kernel/kernel.h"

namespace kilnrt::cpu {

struct Chain {
  // The kernel's axes are rows and columns, and it reads sums from `gemm_block`. There is no chain unless
  // links have all its functions, and it reads and writes whole rows with no masks.
  static std::optional<Chain> of(const kernel::Kernel& kernel);

  std::vector<Link> whole, edge;  // as in ChainCall
};

}  // namespace kilnrt::cpu
