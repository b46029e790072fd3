#include "kilnrt/runtime/weights/budget.h"

#include "kilnrt/plan/arena.h"
#include "kilnrt/plan/streaming.h"
#include "kilnrt/runtime/weights/held.h"
#include "kilnrt/runtime/weights/provenance.h"

namespace kilnrt {

// Resident and streamed weights take turns, so that there is work to hide each transfer behind.
bool WeightBudget::decide(const Digest& weight, size_t size) {
  const auto [entry, is_new] = on_host_.try_emplace(weight, true);
  if (!is_new) return entry->second;
  const double share = static_cast<double>(limit_) / static_cast<double>(total_);
  if (static_cast<double>(resident_) <= share * static_cast<double>(seen_) && resident_ + size <= limit_) {
    resident_ += size;
    entry->second = false;
  }
  seen_ += size;
  return entry->second;
}

Plan WeightBudget::apply(Plan plan) {
  if (limit_ >= total_) return plan;
  const auto of_constant = [&](kernel::BufferId id) {
    const Bytes& bytes = plan.buffers[id].bytes;
    return HeldTensor::of(bytes) ? HeldTensor::of(bytes)->digest() : HeldTensor(bytes, false, {}).digest();
  };
  const std::vector<Digest> folded = folded_digests(plan, of_constant);
  for (const kernel::BufferId id : streamable_weights(plan)) {
    kernel::Buffer& buffer = plan.buffers[id];
    const bool is_folded = buffer.role == kernel::Buffer::Role::folded;
    buffer.on_host = decide(is_folded ? folded[id] : of_constant(id), bytes_of(buffer.type, {}));
  }
  add_fetches(plan);
  return plan;
}

bool WeightBudget::keeps_on_host(const Digest& weight) const {
  const auto found = on_host_.find(weight);
  return found != on_host_.end() && found->second;
}

}  // namespace kilnrt
