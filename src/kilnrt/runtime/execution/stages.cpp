// A context's walk through the stages of a plan.
#include "kilnrt/base/error.h"
#include "kilnrt/runtime/execution/context.h"
#include "kilnrt/runtime/labels.h"

namespace kilnrt {
namespace {

// SplitMix64, which needs no work to seed.
uint64_t next_random(uint64_t& state) {
  uint64_t bits = state += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

}  // namespace

// A value that a fault has spoiled must not become a size or steer a loop.
void Context::read(void* to, const void* from, size_t size) {
  backend_.copy(to, from, size, call_.stream);
  wait();
}

void Context::run_frame(Frame& frame) {
  if (frame.seed) {
    const uint64_t seed = next_random(random_);
    backend_.copy(frame.seed.get(), &seed, sizeof seed, call_.stream);
  }
  for (size_t i = 0; i < frame.phases.size(); ++i) {
    const Phase& phase = frame.schedule->phases[i];
    Frame::Kept& kept = frame.phases[i];
    Sized& sizes = kept.sizes.find(frame.plan(), phase, sizes_);
    place(frame, phase, sizes);
    if (phase.routine) {
      run_segment(frame, phase, sizes);
    } else if (phase.slot >= 0) {
      run_bind(frame, phase);
    } else if (const auto* branch = std::get_if<stage::If>(phase.stage)) {
      run_if(frame, *branch, kept);
    } else if (const auto* loop = std::get_if<stage::While>(phase.stage)) {
      run_while(frame, *loop, kept, sizes);
    }
  }
}

void Context::run_segment(Frame& frame, const Phase& phase, Sized& sized) {
  Launcher& ready = launcher(frame, phase, sized);
  if (call_.profile == nullptr) {
    ready.run(frame.addresses, call_.stream);
    return;
  }
  const std::vector<kernel::Step>& steps = std::get<stage::Segment>(*phase.stage).steps;
  const std::vector<double> times = ready.profile(frame.addresses, call_.stream);
  const SymbolValues sizes = sizes_.by_symbol();
  const auto at_these_sizes = [&](std::vector<Type> types) {
    for (Type& type : types) {
      for (Expr& size : type.shape) size = evaluate(size, sizes);
    }
    return types;
  };
  for (size_t i = 0; i < steps.size(); ++i) {
    call_.profile->push_back({kind_of(steps[i]), steps[i].name, times.at(i),
                              at_these_sizes(inputs_of(frame.plan(), steps[i])),
                              at_these_sizes(outputs_of(frame.plan(), steps[i]))});
  }
}

void Context::run_bind(Frame& frame, const Phase& phase) {
  const auto& [symbol, id] = std::get<stage::Bind>(*phase.stage);
  int64_t& value = sizes_.values[phase.slot];
  read(&value, frame.addresses[id], sizeof value);
  const Range range = symbol.range();
  const bool is_low = range.min != -Range::unbounded && value < range.min;
  if (!is_low && value <= range.max) return;
  fail<InputError>("the data-dependent size ", symbol, " must be ", is_low ? "at least " : "at most ",
                   is_low ? range.min : range.max, ", but is ", value);
}

void Context::run_if(Frame& frame, const stage::If& branch, Frame::Kept& kept) {
  uint8_t holds = 0;
  read(&holds, frame.addresses[branch.condition], sizeof holds);
  Frame& taken = kept.nested[holds != 0 ? 0 : 1];
  for (size_t i = 0; i < branch.operands.size(); ++i) {
    taken.addresses[taken.plan().inputs[i]] = frame.addresses[branch.operands[i]];
  }
  for (size_t i = 0; i < branch.results.size(); ++i) {
    taken.addresses[taken.plan().outputs[i]] = frame.addresses[branch.results[i]];
  }
  run_frame(taken);
}

void Context::run_while(Frame& frame, const stage::While& loop, Frame::Kept& kept, const Sized& sized) {
  Frame& condition = kept.nested[0];
  Frame& body = kept.nested[1];
  const auto set_operand = [&](size_t i, void* address) {
    condition.addresses[condition.plan().inputs[i]] = address;
    body.addresses[body.plan().inputs[i]] = address;
  };
  for (size_t i = 0; i < loop.operands.size(); ++i) set_operand(i, frame.addresses[loop.operands[i]]);
  void* answer = reserve(kept.condition, sizeof(uint8_t));
  condition.addresses[condition.plan().outputs.front()] = answer;

  const size_t count = loop.results.size();
  for (size_t round = 0;; ++round) {
    run_frame(condition);
    uint8_t holds = 0;
    read(&holds, answer, sizeof holds);
    if (holds == 0) break;
    std::vector<Block>& next = kept.carried[round % 2];
    next.resize(count);
    for (size_t i = 0; i < count; ++i) {
      body.addresses[body.plan().outputs[i]] = reserve(next[i], sized.result_bytes[i]);
    }
    run_frame(body);
    for (size_t i = 0; i < count; ++i) set_operand(i, next[i].memory.get());
  }
  for (size_t i = 0; i < count; ++i) {
    if (sized.result_bytes[i] == 0) continue;
    backend_.copy(frame.addresses[loop.results[i]], body.addresses[body.plan().inputs[i]],
                  sized.result_bytes[i], call_.stream);
  }
}

}  // namespace kilnrt
