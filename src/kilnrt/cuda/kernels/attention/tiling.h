// How attention is cut into blocks and warps, and which cuts are worth timing.
#pragma once

#include "kilnrt/cuda/tactic.h"

namespace kilnrt::cuda {

// The fields are the constants of the attention kernels.
struct AttentionTiling {
  int query_warps, key_warps, warp_keys;
  int stages = 2;
  bool by_warpgroups = false;  // for hopper_attention.cuh
  bool holds_all_keys = false;
  int residents = 1;
  int shared_bytes = 0;
  double cycles = 0;  // an estimate, for the sizes that it was chosen for

  // The length of the view's rows as the kernel holds them.
  int padded(const kernel::View& view) const;
  std::string name() const;
  double estimate(const kernel::Attention& attention, const SymbolValues& sizes, const Gpu& gpu) const;
};

// How many blocks there are, if each takes `block_queries` queries of one head.
Expr query_blocks(const kernel::Attention& attention, int block_queries);

// For attention with no more queries than one warp takes.
std::optional<AttentionTiling> few_query_tiling(const kernel::Attention& attention, const Setting& setting);

// The most promising first.
std::vector<AttentionTiling> attention_tilings(const kernel::Attention& attention, const Setting& setting,
                                               bool may_use_warpgroups);

}  // namespace kilnrt::cuda
