#include "kilnrt/kernel/chain.h"

#include <algorithm>

#include "kilnrt/base/hooks.h"
#include "kilnrt/kernel/layout.h"
#include "kilnrt/kernel/slices.h"
#include "kilnrt/kernel/timeline.h"
#include "kilnrt/network/switches.h"

namespace kilnrt::kernel {
namespace {

using Role = Buffer::Role;

constexpr int64_t most_local_bytes = 40 << 10;
constexpr size_t most_links = 24;
// Enough slices to fill a device, each with enough points for a group of threads.
constexpr int64_t least_slices = 256, least_points_a_slice = 2048;
// In scalar operations. A group of threads does the first in about the time that a launch takes.
constexpr int64_t most_link_cost = 128 << 10, most_chain_cost = 512 << 10;
constexpr int64_t longest_row = 256;  // of a scan or a sort

int64_t all_points(const Kernel& kernel) { return (points_of(kernel.axes) * points_of(kernel.row)).value(); }

// One thread goes through a loop, and the threads of a row that lies across memory would each read a line.
bool suits_a_group(const Kernel& kernel) {
  return all_points(kernel) > 0 && (points_of(kernel.row) == 1 || lies_along_row(kernel)) &&
         std::ranges::all_of(kernel.nodes,
                             [](const Node& node) { return points_of(node.axes).value() <= 64; });
}

// Nothing for a step that is too large for one group of threads.
std::optional<int64_t> cost_of(const Step& step) {
  int64_t cost = 0;
  if (std::holds_alternative<Chain>(step.work)) {
    for (const Link& link : links_of(step)) cost += cost_of(link.step).value_or(most_chain_cost);
    return std::get<Chain>(step.work).slices == 1 ? std::optional(cost) : std::nullopt;
  }
  if (std::holds_alternative<Scan>(step.work) || std::holds_alternative<Sort>(step.work)) {
    const Shape sizes = views_of(step).front().sizes;
    const int64_t length = sizes[1].value();
    return sizes[0] == 1 && length > 0 && length <= longest_row ? std::optional(length * length)
                                                                : std::nullopt;
  }
  const auto* kernel = std::get_if<Kernel>(&step.work);
  if (!kernel || all_points(*kernel) > most_link_cost || !suits_a_group(*kernel)) return std::nullopt;
  const std::vector<Shape> free = free_axes(*kernel);
  for (size_t id = 0; id < free.size(); ++id) {
    const Node& node = kernel->nodes[id];
    const bool is_scattered =
        node.kind == Node::Kind::load &&
        std::ranges::none_of(free[id], [&](auto& axis) { return rough_stride(node.index, axis) == 1; });
    cost += points_of(free[id]).value() * (is_scattered ? 16 : 1);
  }
  cost += all_points(*kernel) * std::ssize(kernel->stores);
  return cost <= most_link_cost ? std::optional(cost) : std::nullopt;
}

// Whether neighbouring slices would each use a little of the same cache lines.
bool shares_lines(const Kernel& kernel, const std::vector<BufferId>& locals) {
  const auto shares = [&](BufferId buffer, DType dtype, const Expr& index) {
    const int64_t apart = rough_stride(index, kernel.axes[0]) * size_of(dtype);
    return apart > 0 && apart < 64 && std::ranges::count(locals, buffer) == 0 &&
           index.range().max - index.range().min > 64 * kernel.axes[0].extent().value();
  };
  return std::ranges::any_of(kernel.nodes,
                             [&](const Node& node) {
                               return node.kind == Node::Kind::load &&
                                      shares(node.buffer, node.dtype, node.index);
                             }) ||
         std::ranges::any_of(kernel.stores, [&](const Store& store) {
           return shares(store.buffer, kernel.nodes[store.value].dtype, store.index);
         });
}

class Chaining {
 public:
  explicit Chaining(Lowered& lowered)
      : buffers_(lowered.buffers),
        faults_(lowered.faults),
        first_(static_cast<int>(lowered.folding.size())),
        timeline_(lowered) {}

  void run() {
    for (int time = timeline_.size() - 1; time >= first_; --time) join_sliced(time);
    for (int time = first_; time < timeline_.size(); ++time) {
      check_interrupt();
      for (int at = time; at != none;) at = join_small(at);
    }
    for (int time = first_; time < timeline_.size(); ++time) {
      if (timeline_.at(time) && std::holds_alternative<Chain>(timeline_.at(time)->work)) settle(time);
    }
    timeline_.commit();
  }

 private:
  // A chain in the making, and the times of the steps that it replaces.
  struct Sliced {
    Chain chain;
    std::set<int> times;
    int64_t local_bytes = 0;
  };

  const Step* fixed_step(int time) const {
    const Step* step = time >= first_ ? timeline_.at(time) : nullptr;
    const auto is_fixed = [&](BufferId id) { return is_static(buffers_[id].type.shape); };
    return step && std::ranges::all_of(reads_of(*step), is_fixed) &&
                   std::ranges::all_of(writes_of(*step), is_fixed) && size_symbols_of(*step).empty()
               ? step
               : nullptr;
  }

  const Kernel* sliceable(int time) const {
    const Step* step = fixed_step(time);
    const auto* kernel = step ? std::get_if<Kernel>(&step->work) : nullptr;
    return kernel && !overwrites(*step) && suits_a_group(*kernel) ? kernel : nullptr;
  }

  int64_t count_in(BufferId id) const { return count_of(buffers_[id].type.shape).value(); }
  int64_t bytes_in(BufferId id) const { return count_in(id) * size_of(buffers_[id].type.dtype); }

  // The chain, with the writers of `buffer` in front, if each slice can make its own part of that.
  std::optional<Sliced> with_writers(Sliced sliced, BufferId buffer) const {
    Chain& chain = sliced.chain;
    const int last = *sliced.times.rbegin();
    const int64_t plane = count_in(buffer) / chain.slices;
    sliced.local_bytes += bytes_in(buffer) / chain.slices;
    if (buffers_[buffer].role != Role::temporary || plane == 0 || count_in(buffer) % chain.slices != 0 ||
        sliced.local_bytes > most_local_bytes || timeline_.writers(buffer).empty() ||
        !std::ranges::includes(sliced.times, timeline_.readers(buffer)))
      return std::nullopt;
    for (Link& link : chain.links) {
      auto reader = read_from_plane(*code_of(link.step), buffer, plane);
      if (!reader) return std::nullopt;
      link.step.work = std::move(*reader);
    }
    const Expr slice = code_of(chain.links[0].step)->axes[0];
    for (const int time : timeline_.writers(buffer)) {
      const Kernel* writer = sliceable(time);
      if (!writer || !timeline_.same_block(time, last) ||
          writes_of(*timeline_.at(time)) != std::vector{buffer})
        return std::nullopt;
      for (const BufferId operand : reads_of(*timeline_.at(time))) {
        if (Timeline::any_between(timeline_.writers(operand), time, last + 1)) return std::nullopt;
      }
      for (size_t store = 0; store < writer->stores.size(); ++store) {
        auto link = write_to_plane(*writer, store, slice, plane);
        if (!link) return std::nullopt;
        link->step.name = timeline_.at(time)->name;
        chain.links.insert(chain.links.begin(), std::move(*link));
      }
      sliced.times.insert(time);
    }
    chain.locals.push_back(buffer);
    return chain.links.size() <= most_links ? std::optional(sliced) : std::nullopt;
  }

  void take_in_writers(Sliced& sliced) const {
    for (const BufferId buffer : reads_of({.work = sliced.chain})) {
      if (auto longer = with_writers(sliced, buffer)) return take_in_writers(sliced = std::move(*longer));
    }
  }

  static bool pays(const Chain& chain) {
    int64_t most = 0;
    for (const Link& link : chain.links) {
      if (shares_lines(*code_of(link.step), chain.locals)) return false;
      most = std::max(most, all_points(*code_of(link.step)));
    }
    return most >= least_points_a_slice * chain.slices;
  }

  // Makes the kernel at `time` the last link of the longest chain that any cut of its axes allows.
  void join_sliced(int time) {
    const Kernel* last = sliceable(time);
    if (!last) return;
    Sliced best{.times = {time}};
    int64_t slices = 1;
    for (size_t count = 1; count <= last->axes.size(); ++count) {
      slices *= last->axes[count - 1].extent().value();
      if (slices < least_slices) continue;
      const Step link{.work = slice_axes(*last, count, Expr::variable(slices)),
                      .name = timeline_.at(time)->name};
      Sliced sliced{{slices, {{link}}}, {time}};
      take_in_writers(sliced);
      if (sliced.times.size() >= std::max<size_t>(best.times.size(), 2) && pays(sliced.chain))
        best = std::move(sliced);
    }
    if (best.times.size() == 1) return;
    for (const BufferId id : best.chain.locals) buffers_[id].type.shape = {count_in(id) / best.chain.slices};
    std::vector<std::string> names;
    for (const int each : best.times) {
      names.push_back(timeline_.at(each)->name);
      timeline_.set(each, std::nullopt);
    }
    timeline_.set(time, Step{.work = std::move(best.chain), .name = join(names, "+")});
  }

  std::optional<int64_t> cost_at(int time) const {
    const Step* step = fixed_step(time);
    return step ? cost_of(*step) : std::nullopt;
  }

  // Joins a small step to the last one that it needs, or else to the one before it, and says where that is.
  int join_small(int time) {
    const std::optional<int64_t> cost = cost_at(time);
    if (!cost) return none;
    int producer = none;
    for (const BufferId buffer : reads_of(*timeline_.at(time))) {
      const auto later = timeline_.writers(buffer).lower_bound(time);
      if (later != timeline_.writers(buffer).begin()) producer = std::max(producer, *std::prev(later));
    }
    // What follows from the inputs alone is best done at the start, where it holds no later step up.
    if (producer == none && time > first_ && !reads_of(*timeline_.at(time)).empty()) producer = first_;
    int previous = time - 1;
    while (previous >= first_ && !timeline_.at(previous)) --previous;
    for (const int earlier : {producer, previous}) {
      const std::optional<int64_t> other = cost_at(earlier);
      if (!other || *other + *cost > most_chain_cost || !timeline_.same_block(earlier, time) ||
          !timeline_.is_independent(time, earlier, time))
        continue;
      Chain chain;
      for (const Step* step : {timeline_.at(earlier), timeline_.at(time)}) {
        if (links_of(*step).empty()) chain.links.push_back({*step});
        std::ranges::copy(links_of(*step), std::back_inserter(chain.links));
      }
      if (chain.links.size() > most_links) continue;
      timeline_.set(earlier, Step{.work = std::move(chain),
                                  .name = timeline_.at(earlier)->name + "+" + timeline_.at(time)->name});
      timeline_.set(time, std::nullopt);
      return earlier;
    }
    return none;
  }

  bool conflict(const Step& first, const Step& second) const {
    const auto meet = [&](const std::vector<BufferId>& a, const std::vector<BufferId>& b) {
      return std::ranges::any_of(a,
                                 [&](BufferId id) { return id != faults_ && std::ranges::count(b, id) > 0; });
    };
    return meet(writes_of(first), reads_of(second)) || meet(reads_of(first), writes_of(second)) ||
           ((overwrites(first) || overwrites(second)) && meet(writes_of(first), writes_of(second)));
  }

  // Gives the links their phases, and a single group the buffers that nothing else touches.
  void settle(int time) {
    Step step = *timeline_.at(time);
    Chain& chain = std::get<Chain>(step.work);
    for (auto link = chain.links.begin(); link != chain.links.end(); ++link) {
      for (const Link& earlier : std::span(chain.links.begin(), link)) {
        if (conflict(earlier.step, link->step)) link->phase = std::max(link->phase, earlier.phase + 1);
      }
    }
    std::ranges::stable_sort(chain.links, {}, &Link::phase);
    int64_t room = chain.slices == 1 ? most_local_bytes : 0;
    for (const BufferId id : writes_of(step)) {
      const std::set<int> own = {time};
      if (buffers_[id].role != Role::temporary || timeline_.readers(id) != own ||
          timeline_.writers(id) != own || bytes_in(id) > room)
        continue;
      chain.locals.push_back(id);
      room -= bytes_in(id);
    }
    timeline_.set(time, std::move(step));
  }

  std::vector<Buffer>& buffers_;
  BufferId faults_;
  int first_;  // the time of the first step of a call
  Timeline timeline_;
};

}  // namespace

void make_chains(Lowered& lowered) {
  if (is_enabled("chain")) Chaining(lowered).run();
}

}  // namespace kilnrt::kernel
