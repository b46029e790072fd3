#include <algorithm>

#include "kilnrt/kernel/fuse.h"
#include "kilnrt/kernel/merge.h"
#include "kilnrt/kernel/timeline.h"

namespace kilnrt::kernel {
namespace {

struct Copy {
  BufferId from, to;
};

// The buffers, if all that the step does is to copy the whole of one to the whole of the other.
std::optional<Copy> as_copy(const Step* step, const std::vector<Buffer>& buffers) {
  const Kernel* kernel = step ? std::get_if<Kernel>(&step->work) : nullptr;
  if (!kernel || kernel->nodes.size() != 1 || kernel->stores.size() != 1) return std::nullopt;
  const Node& load = kernel->nodes[0];
  const Store& store = kernel->stores[0];
  if (load.kind != Node::Kind::load || load.index != store.index) return std::nullopt;
  const auto axes = dense_axes(store.index, *kernel);
  const auto is_whole = [&](BufferId id) {
    return count_of(buffers[id].type.shape) == count_of(extents_of(*axes));
  };
  if (!axes || !is_whole(load.buffer) || !is_whole(store.buffer) || overwrites(*step)) return std::nullopt;
  return Copy{load.buffer, store.buffer};
}

// Whether the copy's source can live in its destination from the start.
bool can_share(const Timeline& timeline, int time, const Copy& copy, const std::vector<Buffer>& buffers) {
  const std::set<int>& writers = timeline.writers(copy.from);
  if (buffers[copy.from].role != Buffer::Role::temporary || writers.empty()) return false;
  const int born = *writers.begin();
  const auto ends_a_block = [&](int other) { return timeline.at(other) == nullptr; };
  if (ends_a_block(born) || std::ranges::any_of(timeline.readers(copy.from), ends_a_block)) return false;
  // An output's size may not be known in an earlier block.
  if (!timeline.same_block(born, time) && buffers[copy.to].role == Buffer::Role::output) return false;

  // The destination's old contents must not be needed once the source is begun, unless it begins as them.
  const auto first = as_copy(timeline.at(born), buffers);
  const int from = first && first->from == copy.to ? born : born - 1;
  if (Timeline::any_between(timeline.readers(copy.to), from, time)) return false;
  // Nor may a later scatter change what the source's readers see.
  return *timeline.readers(copy.from).rbegin() == time || *timeline.writers(copy.to).rbegin() == time;
}

}  // namespace

void elide_copies(Lowered& lowered) {
  Timeline timeline(lowered);
  for (int time = 0; time < timeline.size(); ++time) {
    const auto copy = as_copy(timeline.at(time), lowered.buffers);
    if (!copy || !can_share(timeline, time, *copy, lowered.buffers)) continue;
    std::set<int> users = timeline.readers(copy->from);
    users.insert(timeline.writers(copy->from).begin(), timeline.writers(copy->from).end());
    for (const int user : users) {
      Step step = *timeline.at(user);
      visit_buffers(step, [&](BufferId& buffer) { buffer = buffer == copy->from ? copy->to : buffer; });
      const auto left = as_copy(&step, lowered.buffers);
      timeline.set(user, left && left->from == left->to ? std::nullopt : std::optional(std::move(step)));
    }
  }
  timeline.commit();
}

}  // namespace kilnrt::kernel
