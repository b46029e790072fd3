#pragma once  // internal

#include "kilnrt/network/network.h"

namespace kilnrt {

struct OptimizeOptions {
  // Whether matrices may be joined into new ones.
  bool may_copy_weights = true;
  // Whether batch norm may go into filters, whose originals then have to be kept on the host.
  bool may_scale_filters = true;
  // Whether a product may read part of a matrix. That costs a copy where matrices are repacked.
  bool may_slice_weights = false;
};

// A network that gives the same results with less work, on any back end. Rewrites on weights are
// spelled as layers over the original constants, so the constants keep their names and values.
std::unique_ptr<Network> optimize(const Network& network, const OptimizeOptions& options = {});

}  // namespace kilnrt
