#include "kilnrt/runtime/execution/executable.h"

#include <algorithm>

#include "kilnrt/base/error.h"
#include "kilnrt/plan/calls.h"
#include "kilnrt/runtime/execution/folding.h"

namespace kilnrt {
namespace {

using kernel::BufferId;
using Role = kernel::Buffer::Role;
using Symbols = std::set<Expr, ExprOrder>;

std::set<BufferId> buffers_of(const Stage& stage) {
  const auto results = results_of(stage);
  std::set<BufferId> used(results.begin(), results.end());
  const auto add = [&](const std::vector<BufferId>& more) { used.insert(more.begin(), more.end()); };
  if (const auto* segment = std::get_if<stage::Segment>(&stage)) {
    for (const kernel::Step& step : segment->steps) {
      add(reads_of(step));
      add(writes_of(step));
    }
  } else if (const auto* bind = std::get_if<stage::Bind>(&stage)) {
    used.insert(bind->buffer);
  } else if (const auto* branch = std::get_if<stage::If>(&stage)) {
    used.insert(branch->condition);
    add(branch->operands);
  } else {
    add(std::get<stage::While>(stage).operands);
  }
  return used;
}

void add_symbols(Symbols& to, const Shape& sizes) {
  for (const Expr& size : sizes) {
    for (const Expr& symbol : symbols_of(size)) to.insert(symbol);
  }
}

bool all_known(const Shape& sizes, const Symbols& known) {
  Symbols used;
  add_symbols(used, sizes);
  return std::ranges::includes(known, used, ExprOrder{});
}

// Moves out of `pending` the guards that can now be checked.
std::vector<Guard> take_ready(std::vector<Guard>& pending, const Symbols& known) {
  std::vector<Guard> ready, waiting;
  for (Guard& guard : pending)
    (all_known({guard.condition}, known) ? ready : waiting).push_back(std::move(guard));
  pending = std::move(waiting);
  return ready;
}

Symbols symbols_of(const Plan& plan, const Phase& phase, const std::set<BufferId>& buffers) {
  Symbols used;
  for (const Guard& guard : phase.guards) add_symbols(used, {guard.condition});
  for (const BufferId id : buffers) add_symbols(used, plan.buffers[id].type.shape);
  if (const auto* segment = std::get_if<stage::Segment>(phase.stage)) {
    for (const kernel::Step& step : segment->steps) add_symbols(used, size_symbols_of(step));
  }
  return used;
}

}  // namespace

std::span<const BufferId> results_of(const Stage& stage) {
  if (const auto* branch = std::get_if<stage::If>(&stage)) return branch->results;
  if (const auto* loop = std::get_if<stage::While>(&stage)) return loop->results;
  return {};
}

Executable::Executable(const Network& network, std::shared_ptr<Backend> backend, WeightLoader& loader)
    : backend_(std::move(backend)),
      plan_(loader.budget.apply(make_plan(network, backend_->target()))),
      inputs_(network, slots_),
      placeholder_(backend_->allocate(arena_alignment)) {
  schedule_ = compile(plan_, {inputs_.symbols().begin(), inputs_.symbols().end()}, inputs_.guards(), loader);
  backend_->wait(nullptr);
}

Schedule Executable::compile(const Plan& plan, Symbols known, std::vector<Guard> guards,
                             WeightLoader& loader) {
  const bool is_nested = &plan != &plan_;
  guards.insert(guards.end(), plan.guards.begin(), plan.guards.end());

  // One more than the stages: outputs that no stage writes are empty, and are placed at the end.
  std::vector<std::set<BufferId>> uses;
  std::vector<bool> is_used(plan.buffers.size());
  std::vector<size_t> last_use(plan.buffers.size());
  for (const Stage& stage : plan.stages) {
    uses.push_back(buffers_of(stage));
    for (const BufferId id : uses.back()) {
      is_used[id] = true;
      last_use[id] = uses.size() - 1;
    }
  }
  uses.emplace_back();
  for (const BufferId id : plan.outputs) {
    if (!is_used[id]) uses.back().insert(id);
  }

  Schedule schedule{&plan, std::vector<Memory>(plan.buffers.size())};
  list_state(schedule);
  Constants constants = fold_constants(plan, is_used, loader);
  std::vector<bool> is_placed(plan.buffers.size());
  for (size_t now = 0; now < uses.size(); ++now) {
    Phase phase{now < plan.stages.size() ? &plan.stages[now] : nullptr, take_ready(guards, known)};
    for (const BufferId id : uses[now]) {
      // A nested plan writes its outputs where its parent says.
      const Role role = plan.buffers[id].role;
      const bool needs_memory = role == Role::carried || (role == Role::output && !is_nested);
      if (needs_memory && !is_placed[id]) phase.placed.push_back(id);
      is_placed[id] = true;
    }
    for (const Expr& symbol : symbols_of(plan, phase, uses[now])) {
      require<UnsupportedError>(known.contains(symbol), "the size ", symbol,
                                " is needed before any input's shape or any tensor gives it a value");
      phase.key.push_back(slots_.of(symbol));
    }
    // A segment is handed its constants outright where no later stage needs them.
    const bool is_segment = std::get_if<stage::Segment>(phase.stage) != nullptr;
    Constants handed(is_segment ? constants.size() : 0);
    for (const BufferId id : uses[now]) {
      if (is_segment) {
        handed[id] = constants[id];
      } else if (constants[id]) {
        schedule.resident[id] = constants[id]->keep();
      }
      if (last_use[id] == now) constants[id].reset();
    }
    if (phase.stage != nullptr) compile_stage(plan, phase, known, std::move(handed), loader);
    const bool has_work = phase.stage != nullptr || !phase.guards.empty() || !phase.placed.empty();
    if (has_work) schedule.phases.push_back(std::move(phase));
  }
  if (!guards.empty()) {
    fail<UnsupportedError>("a condition is about a size that never gets a value: ", guards.front().message);
  }
  return schedule;
}

void Executable::compile_stage(const Plan& plan, Phase& phase, Symbols& known, Constants constants,
                               WeightLoader& loader) {
  const auto nest = [&](const Plan& nested) {
    for (const BufferId id : nested.outputs) {
      require<UnsupportedError>(all_known(nested.buffers[id].type.shape, known),
                                "a branch or a loop gives a tensor whose size depends on data inside it");
    }
    phase.nested.push_back(compile(nested, known, {}, loader));
  };
  if (const auto* segment = std::get_if<stage::Segment>(phase.stage)) {
    require_functions(segment->steps, !backend_->is_on_host());
    phase.temporaries = lifetimes_of(plan, *segment);
    phase.routine = backend_->compile(plan, *segment, std::move(constants));
  } else if (const auto* bind = std::get_if<stage::Bind>(phase.stage)) {
    phase.slot = slots_.of(bind->symbol);
    known.insert(bind->symbol);
  } else if (const auto* branch = std::get_if<stage::If>(phase.stage)) {
    nest(*branch->then_branch);
    nest(*branch->else_branch);
  } else {
    const auto& loop = std::get<stage::While>(*phase.stage);
    nest(*loop.condition);
    nest(*loop.body);
  }
}

void Executable::list_state(Schedule& schedule) {
  for (size_t id = 0; id < schedule.resident.size(); ++id) {
    const kernel::Buffer& buffer = schedule.plan->buffers[id];
    is_random_ |= buffer.role == Role::seed;
    if (buffer.role != Role::state) continue;
    schedule.states.emplace_back(id, states_.size());
    states_.push_back(&buffer);
  }
}

}  // namespace kilnrt
