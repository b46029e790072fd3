#include "kilnrt/optimize/optimize.h"

#include "kilnrt/network/rewrite.h"
#include "kilnrt/network/switches.h"
#include "kilnrt/optimize/passes.h"

namespace kilnrt {

std::unique_ptr<Network> optimize(const Network& network, const OptimizeOptions& options) {
  const Rule keep = [](Network& /*into*/, const Layer& /*layer*/, const Values& /*in*/) { return Value(); };
  auto result = is_enabled("simplify") ? passes::simplify(network) : rewrite(network, keep);
  result = passes::keep_narrow(*result);
  if (options.may_scale_filters && is_enabled("fold_scales")) result = passes::fold_scales(*result);
  if (options.may_copy_weights && is_enabled("merge_products")) result = passes::merge_products(*result);
  if (options.may_slice_weights && is_enabled("merge_products")) result = passes::split_gates(*result);
  return result;
}

}  // namespace kilnrt
