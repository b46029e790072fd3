// How a tensor-core product is cut into tiles, and which cuts are worth timing.
#pragma once

#include "kilnrt/cuda/candidate.h"

namespace kilnrt::cuda {

// A matmul is a convolution with one tap.
struct ProductSize {
  int64_t rows, columns, channels, taps, groups;  // `channels` are those of one group
  int element_bytes;
  int epilogue_cost;  // instructions a result, roughly
  bool rows_vary;     // from call to call, with the same code
};

// The fields are the constants of product.cuh.
struct ProductTiling {
  int tile_m, tile_n;
  int teams = 1;
  bool alternate = false;
  int split = 1;
  int residents = 1;  // blocks that fit on one processor
  int tile_k = 0;
  int stages = 0;
  int chunk = 0;
  int exchange_bytes = 0;
  int shared_bytes = 0;
  int threads = 0;
  int64_t blocks = 0;
  double cycles = 0;  // an estimate

  std::string name() const;
};

// The most promising first.
std::vector<ProductTiling> product_tilings(const ProductSize& size, const Gpu& gpu, size_t most);

}  // namespace kilnrt::cuda
