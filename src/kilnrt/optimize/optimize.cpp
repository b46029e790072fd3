#include "kilnrt/optimize/optimize.h"

#include "kilnrt/optimize/passes.h"

namespace kilnrt {

std::unique_ptr<Network> optimize(const Network& network) {
  return passes::merge_products(*passes::fold_scales(*passes::simplify(network)));
}

}  // namespace kilnrt
