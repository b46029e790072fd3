#include "kilnrt/kernel/groups.h"

#include <algorithm>
#include <set>

namespace kilnrt::kernel {
namespace {

// Whether the later product needs the earlier one's result, with no write to their ends on the way.
bool leads_to(std::span<const Step> steps, BufferId ends) {
  std::set<BufferId> reached;
  const auto follows = [&](const Step& step) {
    return std::ranges::any_of(reads_of(step), [&](BufferId id) { return reached.contains(id); });
  };
  for (const Step& step : steps.first(steps.size() - 1)) {
    const std::vector<BufferId> written = writes_of(step);
    if (std::ranges::count(written, ends) > 0) return false;
    if (&step == steps.data() || follows(step)) reached.insert(written.begin(), written.end());
  }
  return follows(steps.back());
}

}  // namespace

void mark_repeated_groups(std::span<Step> steps) {
  std::vector<size_t> grouped;
  for (size_t i = 0; i < steps.size(); ++i) {
    auto* product = std::get_if<Matmul>(&steps[i].work);
    if (!product || !product->group_ends) continue;
    product->repeats_groups = std::ranges::any_of(grouped, [&](size_t first) {
      const Matmul& earlier = std::get<Matmul>(steps[first].work);
      // A product without results is left out, and so reads nothing.
      const bool runs_too =
          earlier.out.sizes[0] == product->out.sizes[0] && earlier.out.sizes[1].range().min > 0;
      return earlier.group_ends == product->group_ends && runs_too &&
             leads_to(steps.subspan(first, i - first + 1), product->group_ends->buffer);
    });
    grouped.push_back(i);
  }
}

}  // namespace kilnrt::kernel
