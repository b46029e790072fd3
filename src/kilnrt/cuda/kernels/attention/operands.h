// What every attention kernel is told about its operands.
#pragma once

#include "kilnrt/cuda/codegen/source.h"

namespace kilnrt::cuda {

// Whether every row of a view of rank 4 starts at a multiple of `elements`.
bool rows_are_aligned(const kernel::View& view, int elements);

bool has_formula(const kernel::Attention& attention);

// Of what its code gives, if it has any. Else boolean if the mask is packed, or there is none.
DType mask_type(const kernel::Attention& attention);

// The condition on which a kernel is to leave out keys that the mask hides.
Expr skips_keys(const kernel::Attention& attention);

// The condition on which TMA takes the queries, keys and values, and their maps for boxes of so many rows.
Expr suits_tma(const kernel::Attention& attention);
std::vector<TensorMap> tensor_maps(const kernel::Attention& attention, int queries, int keys);

// Defines the sizes, the mask, and the address of each row, and adds attention_block.cuh.
void define_attention(Source& source, const kernel::Attention& attention, int block_queries, int threads);

}  // namespace kilnrt::cuda
