#include "kilnrt/kernel/fuse.h"

#include <algorithm>

#include "kilnrt/base/hooks.h"
#include "kilnrt/kernel/emitter.h"
#include "kilnrt/kernel/layout.h"
#include "kilnrt/kernel/merge.h"
#include "kilnrt/kernel/placement.h"
#include "kilnrt/kernel/recompute.h"
#include "kilnrt/kernel/timeline.h"
#include "kilnrt/network/switches.h"

namespace kilnrt::kernel {
namespace {

// Attention's code is its mask's, which stores nothing.
bool can_host(const Step& step) { return step.epilogue || std::holds_alternative<Kernel>(step.work); }

Step with_code(Step step, Kernel kernel) {
  *code_of(step) = std::move(kernel);
  return step;
}

// If the epilogue only copies the product to evenly spaced rows, the product can be written there.
void drop_copying_epilogue(Step& step) {
  if (!step.epilogue || step.epilogue->nodes.size() != 1 || step.epilogue->stores.size() != 1) return;
  const Kernel& copy = *step.epilogue;
  auto* matmul = std::get_if<Matmul>(&step.work);
  View& out = matmul ? matmul->out : std::get<Convolution>(step.work).out;
  if (copy.nodes[0].kind != Node::Kind::load || copy.nodes[0].buffer != out.buffer) return;
  const int rank = static_cast<int>(out.sizes.size());
  const Axes order = matmul ? row_major(rank) : channels_last(rank);
  View view{copy.stores[0].buffer, out.dtype, copy.stores[0].index, out.sizes, out.strides};
  std::optional<Expr> next;  // the stride that the next axis out must have, once the rows' is known
  for (int i = rank - 1; i >= 0; --i) {
    const Expr& axis = copy.axes[i];
    if (axis.extent() == 1) continue;
    const auto stride = stride_of(view.offset, axis);
    if (!stride || (i == rank - 1 && *stride != 1) || (next && stride != next)) return;
    if (i < rank - 1) {
      if (!provably_at_most(copy.axes.back().extent(), *stride)) return;
      if (copy.axes.back().extent() == 1 && !next && *stride != 1) return;
      next = *stride * axis.extent();
    }
    view.strides[order[i]] = *stride;
    view.offset = view.offset - *stride * axis;
  }
  if (std::ranges::any_of(symbols_of(view.offset), &Expr::is_variable)) return;
  out = view;
  step.epilogue.reset();
}

bool overwrites_operand(const Step& first, const Step& second) {
  const std::vector<BufferId> operands = reads_of(first);
  return std::ranges::find_first_of(operands, writes_of(second)) != operands.end();
}

class Fusion {
 public:
  Fusion(Lowered& lowered, const Target& target)
      : buffers_(lowered.buffers), is_memory_bound_(target.is_memory_bound), timeline_(lowered) {}

  void run() {
    const bool merges = is_enabled("fuse");
    for (int time = 0; merges && time < timeline_.size(); ++time) {
      check_interrupt();
      for (int at = time; at != none;) at = merge_backwards(at);
    }
    for (int time = 0; merges && is_memory_bound_ && time < timeline_.size(); ++time) {
      share_among_parts(time);
      sink_forwards(time);
    }
    for (int time = timeline_.size() - 1; time >= 0; --time) {
      check_interrupt();
      drop_unread(time);
      if (!timeline_.at(time)) continue;
      Step step = *timeline_.at(time);
      drop_copying_epilogue(step);
      timeline_.set(time, std::move(step));
    }
    timeline_.commit();
  }

 private:
  // Earlier steps that made what this one reads, latest first; then those that read it just before. A
  // quantised operand costs the least to leave in memory, so its maker comes after the others.
  std::vector<int> partners(int time) const {
    std::set<int, std::greater<>> producers;
    std::set<int, std::greater<>> siblings;
    std::set<int> wide;
    for (const BufferId buffer : reads_of(*timeline_.at(time))) {
      const std::set<int>& writers = timeline_.writers(buffer);
      if (writers.size() == 1 && *writers.begin() < time) {
        producers.insert(*writers.begin());
        const DType dtype = buffers_[buffer].type.dtype;
        if (size_of(dtype) > 1 || dtype == DType::boolean) wide.insert(*writers.begin());
      }
      const auto self = timeline_.readers(buffer).find(time);
      if (self != timeline_.readers(buffer).begin()) siblings.insert(*std::prev(self));
    }
    std::vector<int> all(producers.begin(), producers.end());
    std::ranges::stable_partition(all, [&](int maker) { return wide.contains(maker); });
    std::ranges::copy_if(siblings, std::back_inserter(all),
                         [&](int other) { return !producers.contains(other); });
    return all;
  }

  // Merges the kernel at `time` with one earlier step, and says where the result is.
  int merge_backwards(int time) {
    const Step* second = timeline_.at(time);
    if (!second || !std::holds_alternative<Kernel>(second->work) || overwrites(*second)) return none;
    for (const int earlier : partners(time)) {
      const Step* first = timeline_.at(earlier);
      if (!first || !can_host(*first) || overwrites(*first) || !timeline_.same_block(earlier, time)) continue;
      const bool moves_up = timeline_.is_independent(time, earlier, time);
      if (!moves_up && !timeline_.is_independent(earlier, earlier, time)) continue;
      if (overwrites_operand(*first, *second)) continue;
      auto merged = merge(*code_of(*first), *code_of(*second), first->epilogue.has_value(), is_memory_bound_);
      if (!merged) continue;
      Step step = with_code(*first, std::move(*merged));
      if (!step.name.ends_with(second->name)) step.name += "+" + second->name;
      const int at = moves_up ? earlier : time;
      timeline_.set(moves_up ? time : earlier, std::nullopt);
      timeline_.set(at, std::move(step));
      drop_unread(at);
      return at;
    }
    return none;
  }

  // Gives the kernel at `time` to the row kernels that write the parts of a concatenation which it alone
  // reads, as when norms are joined before a rotary embedding.
  void share_among_parts(int time) {
    const Step* second = timeline_.at(time);
    if (!second || !std::holds_alternative<Kernel>(second->work) || overwrites(*second)) return;
    for (const BufferId whole : reads_of(*second)) {
      const std::set<int> writers = timeline_.writers(whole);
      if (buffers_[whole].role != Buffer::Role::temporary || writers.size() < 2 ||
          timeline_.readers(whole).size() != 1 ||
          count_of(buffers_[whole].type.shape) != points_of(code_of(*second)->axes) ||
          !timeline_.same_block(*writers.begin(), time) ||
          !timeline_.is_independent(time, *writers.begin() - 1, time, whole))
        continue;
      std::map<int, Step> parts;
      for (const int earlier : writers) {
        const Step* first = timeline_.at(earlier);
        const auto* rows =
            earlier < time && !overwrites(*first) ? std::get_if<Kernel>(&first->work) : nullptr;
        if (auto merged = rows ? merge_into_part(*rows, *code_of(*second), whole) : std::nullopt)
          parts[earlier] = {.work = std::move(*merged), .name = first->name + "+" + second->name};
      }
      if (parts.size() != writers.size()) continue;
      timeline_.set(time, std::nullopt);
      for (auto& [earlier, step] : parts) timeline_.set(earlier, std::move(step));
      return;
    }
  }

  // Moves the kernel at `time` into the one kernel that reads its results, if that takes them row by row
  // or scatters with them.
  void sink_forwards(int time) {
    const Step* first = timeline_.at(time);
    const auto* source = first ? std::get_if<Kernel>(&first->work) : nullptr;
    if (!source || overwrites(*first)) return;
    std::set<int> readers;
    for (const BufferId buffer : writes_of(*first)) {
      if (buffers_[buffer].role != Buffer::Role::temporary || timeline_.writers(buffer).size() != 1) return;
      readers.insert(timeline_.readers(buffer).begin(), timeline_.readers(buffer).end());
    }
    if (readers.size() != 1) return;
    const int later = *readers.begin();
    const Step* second = timeline_.at(later);
    if (!second || !std::holds_alternative<Kernel>(second->work) || !timeline_.same_block(time, later) ||
        !timeline_.is_independent(time, time, later) || overwrites_operand(*first, *second))
      return;
    auto merged =
        (overwrites(*second) ? merge_into_scatter : sink_rows)(*source, std::get<Kernel>(second->work));
    if (!merged) return;
    Step step{.work = std::move(*merged), .name = first->name + "+" + second->name};
    timeline_.set(time, std::nullopt);
    timeline_.set(later, std::move(step));
    drop_unread(later);
  }

  bool is_unread(BufferId buffer) const {
    const Buffer::Role role = buffers_[buffer].role;
    return (role == Buffer::Role::temporary || role == Buffer::Role::folded) &&
           timeline_.readers(buffer).empty();
  }

  void drop_unread(int time) {
    const Step* step = timeline_.at(time);
    if (!step) return;
    if (!can_host(*step)) {
      if (const View* result = result_of(*step); result && is_unread(result->buffer))
        timeline_.set(time, std::nullopt);
      return;
    }
    const Kernel* kernel = code_of(*step);
    const auto unread = [&](const Store& store) { return is_unread(store.buffer); };
    if (std::ranges::none_of(kernel->stores, unread)) return;
    Emitter code;
    std::vector<Store> stores = code.copy(*kernel, {});
    std::erase_if(stores, unread);
    timeline_.set(time, stores.empty() ? std::nullopt
                                       : std::optional(with_code(
                                             *step, code.finish(kernel->axes, kernel->row, stores))));
  }

  const std::vector<Buffer>& buffers_;
  bool is_memory_bound_;
  Timeline timeline_;
};

}  // namespace

void fuse(Lowered& lowered, const Target& target) { Fusion(lowered, target).run(); }

}  // namespace kilnrt::kernel
