#include <algorithm>

#include "kilnrt/kernel/elements.h"
#include "kilnrt/kernel/fuse.h"
#include "kilnrt/kernel/layout.h"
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
  const auto is_whole = [&](BufferId id) { return count_of(buffers[id].type.shape) == points_of(*axes); };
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

// Where `copy` puts the elements of `view`, if it takes them all and leaves rows whole and aligned.
std::optional<View> destination_of(const View& view, const Kernel& copy) {
  if (copy.nodes.size() != 1 || copy.stores.size() != 1 || copy.nodes[0].mask != none) return std::nullopt;
  const auto axes = dense_axes(copy.nodes[0].index, copy);
  const Expr count = count_of(view.sizes);
  if (!axes || points_of(*axes) != count || points_of(copy.axes) != count) return std::nullopt;
  const Shape index = index_over(view.sizes);
  const Shape point = unflatten(dot(index, view.strides), extents_of(*axes));
  ExprMap<Expr> replacements;
  for (size_t i = 0; i < point.size(); ++i) replacements[(*axes)[i]] = point[i];
  auto moved = strided_view(copy.stores[0].buffer, view.dtype, substitute(copy.stores[0].index, replacements),
                            index, view.sizes);
  const auto is_aligned = [](const Expr& e) { return provably_multiple(e, 8); };
  if (!moved || moved->strides.back() != 1 || !is_aligned(moved->offset) ||
      !std::all_of(moved->strides.begin(), moved->strides.end() - 1, is_aligned))
    return std::nullopt;
  return moved;
}

// Attention has no epilogue, but it can write its rows into a concatenation as well as anywhere.
void attend_in_place(Timeline& timeline, int time, const std::vector<Buffer>& buffers) {
  const auto* attention = timeline.at(time) ? std::get_if<Attention>(&timeline.at(time)->work) : nullptr;
  if (!attention || buffers[attention->out.buffer].role != Buffer::Role::temporary) return;
  const BufferId result = attention->out.buffer;
  if (timeline.readers(result).size() != 1 || timeline.writers(result).size() != 1) return;
  const int later = *timeline.readers(result).begin();
  const Kernel* copy = timeline.at(later) ? std::get_if<Kernel>(&timeline.at(later)->work) : nullptr;
  if (!copy || overwrites(*timeline.at(later)) || !timeline.same_block(time, later)) return;
  const auto moved = destination_of(attention->out, without_divisions(*copy, result).value_or(*copy));
  if (!moved || !timeline.is_independent(later, time, later) ||
      timeline.readers(moved->buffer).contains(time))
    return;
  Step step = *timeline.at(time);
  std::get<Attention>(step.work).out = *moved;
  timeline.set(later, std::nullopt);
  timeline.set(time, std::move(step));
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
  for (int time = 0; time < timeline.size(); ++time) attend_in_place(timeline, time, lowered.buffers);
  timeline.commit();
}

}  // namespace kilnrt::kernel
