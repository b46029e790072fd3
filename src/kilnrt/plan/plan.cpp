#include "kilnrt/plan/plan.h"

#include <algorithm>
#include <iomanip>

#include "kilnrt/base/error.h"
#include "kilnrt/kernel/chain.h"
#include "kilnrt/kernel/expand.h"
#include "kilnrt/kernel/fuse.h"
#include "kilnrt/kernel/groups.h"
#include "kilnrt/kernel/narrow.h"
#include "kilnrt/kernel/recognize.h"

namespace kilnrt {
namespace {

using kernel::BufferId;
using Role = kernel::Buffer::Role;

// In the order of use, with repeats.
std::vector<BufferId> state_of(kernel::Lowered& lowered) {
  std::vector<BufferId> state;
  const auto use = [&](BufferId& id) {
    if (lowered.buffers[id].role == Role::state) state.push_back(id);
  };
  for (kernel::Block& block : lowered.blocks) {
    for (kernel::Step& step : block.steps) visit_buffers(step, use);
    std::ranges::for_each(block.operands, use);
    std::ranges::for_each(block.results, use);
  }
  return state;
}

// Leaves out the buffers that fusion made needless, and marks the temporaries that outlive a block.
void settle_buffers(kernel::Lowered& lowered, std::vector<BufferId> state) {
  std::vector<kernel::Buffer> kept;
  std::vector<BufferId> renumbered(lowered.buffers.size(), kernel::none);
  std::vector<const void*> first_place;
  const void* place = nullptr;
  const auto use = [&](BufferId& id) {
    if (renumbered[id] == kernel::none) {
      renumbered[id] = static_cast<BufferId>(kept.size());
      kept.push_back(std::move(lowered.buffers[id]));
      first_place.push_back(place);
    }
    id = renumbered[id];
    if (kept[id].role == Role::temporary && (place == nullptr || first_place[id] != place))
      kept[id].role = Role::carried;
  };
  for (BufferId& id : lowered.inputs) use(id);
  for (BufferId& id : lowered.outputs) use(id);
  for (BufferId& id : state) use(id);
  for (kernel::Step& step : lowered.folding) visit_buffers(step, use);
  for (kernel::Block& block : lowered.blocks) {
    place = &block;
    for (kernel::Step& step : block.steps) visit_buffers(step, use);
    place = nullptr;
    for (BufferId& id : block.operands) use(id);
    for (BufferId& id : block.results) use(id);
  }
  lowered.buffers = std::move(kept);
}

void verify_kernels(const kernel::Step& step) {
  if (const auto* code = std::get_if<kernel::Kernel>(&step.work)) verify(*code);
  if (step.epilogue) verify(*step.epilogue);
  std::ranges::for_each(links_of(step), verify_kernels, &kernel::Link::step);
}

Plan plan_expanded(const Network& network, const kernel::Target& target) {
  kernel::Lowered lowered = lower(network, target);
  elide_copies(lowered);
  fuse(lowered, target);
  // Callers see the order of the state, so it must not follow the steps that chains move.
  std::vector<BufferId> state = state_of(lowered);
  if (target.chains) make_chains(lowered);
  settle_buffers(lowered, std::move(state));
  std::ranges::for_each(lowered.folding, verify_kernels);

  const auto nested = [&](const std::shared_ptr<const Network>& inner) {
    return std::make_shared<const Plan>(plan_expanded(*inner, target));
  };
  std::vector<Stage> stages;
  for (kernel::Block& block : lowered.blocks) {
    std::ranges::for_each(block.steps, verify_kernels);
    mark_repeated_groups(block.steps);
    if (!block.steps.empty()) stages.emplace_back(stage::Segment{std::move(block.steps)});
    if (!block.ending) continue;
    const std::vector<BufferId>& in = block.operands;
    if (const auto* bind = block.ending.as<op::Bind>()) {
      stages.emplace_back(stage::Bind{bind->symbol, in[0]});
    } else if (const auto* branch = block.ending.as<op::If>()) {
      stages.emplace_back(stage::If{in[0],
                                    {in.begin() + 1, in.end()},
                                    block.results,
                                    nested(branch->then_branch),
                                    nested(branch->else_branch)});
    } else if (const auto* loop = block.ending.as<op::While>()) {
      stages.emplace_back(stage::While{in, block.results, nested(loop->condition), nested(loop->body)});
    }
  }
  return {std::move(lowered.buffers),       std::move(lowered.inputs), std::move(lowered.outputs),
          std::move(lowered.folding),       std::move(stages),         network.guards(),
          std::move(lowered.fault_messages)};
}

}  // namespace

Plan make_plan(const Network& network, const kernel::Target& target) {
  return plan_expanded(*expand(*recognize_attention(*narrow_products(network, target), target), target),
                       target);
}

std::ostream& operator<<(std::ostream& out, const Plan& plan) {
  constexpr const char* roles[] = {"input", "output", "constant",  "folded", "state",
                                   "seed",  "fault",  "temporary", "carried"};
  for (size_t id = 0; id < plan.buffers.size(); ++id) {
    const kernel::Buffer& buffer = plan.buffers[id];
    out << 'b' << id << ": " << roles[static_cast<int>(buffer.role)] << ' ' << buffer.type;
    if (buffer.on_host) out << " on the host";
    if (!buffer.name.empty()) out << ' ' << std::quoted(buffer.name);
    out << '\n';
  }
  if (!plan.folding.empty()) out << "folding\n" << join(plan.folding, "");
  for (const Stage& next : plan.stages) {
    if (const auto* segment = std::get_if<stage::Segment>(&next)) {
      out << "segment\n" << join(segment->steps, "");
    } else if (const auto* bind = std::get_if<stage::Bind>(&next)) {
      out << "bind " << bind->symbol << " to b" << bind->buffer << '\n';
    } else if (const auto* branch = std::get_if<stage::If>(&next)) {
      out << "if b" << branch->condition << " with (" << join(branch->operands) << ") to ("
          << join(branch->results) << ") {\n"
          << *branch->then_branch << "} else {\n"
          << *branch->else_branch << "}\n";
    } else if (const auto* loop = std::get_if<stage::While>(&next)) {
      out << "while with (" << join(loop->operands) << ") to (" << join(loop->results) << ") {\n"
          << *loop->condition << "} do {\n"
          << *loop->body << "}\n";
    }
  }
  return out;
}

}  // namespace kilnrt
