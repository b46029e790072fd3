// The optimizer's passes. Each gives a new network with the same results.
#pragma once  // internal

#include "kilnrt/network/network.h"

namespace kilnrt::passes {

// Local rules: work is done before a broadcast, identities go, and attention shares repeated heads.
std::unique_ptr<Network> simplify(const Network& network);

// A narrow weight that is cast and scaled becomes a Dequantize, and zero points that are all 0 go.
std::unique_ptr<Network> keep_narrow(const Network& network);

// A constant scale and shift of each channel after a convolution, as in batch norm, joins its weights
// if they stay within their type's range.
std::unique_ptr<Network> fold_scales(const Network& network);

// Products of one matrix with several weights, such as query, key and value, become one product.
std::unique_ptr<Network> merge_products(const Network& network);

// A product whose two halves meet element by element becomes two, which meet in the second's epilogue.
std::unique_ptr<Network> split_gates(const Network& network);

}  // namespace kilnrt::passes
