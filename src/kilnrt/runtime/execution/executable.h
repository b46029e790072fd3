// A network compiled for one back end: all that its calls share. It never changes.
#pragma once  // internal

#include <set>

#include "kilnrt/plan/arena.h"
#include "kilnrt/plan/backend.h"
#include "kilnrt/runtime/execution/inputs.h"

#pragma GCC visibility push(default)
namespace kilnrt {

class WeightLoader;
struct Schedule;

// A stage, with what the host does before it.
struct Phase {
  const Stage* stage = nullptr;  // none if the phase only finishes a plan
  // The guards whose symbols have just become known.
  std::vector<Guard> guards;
  // The outputs and carried buffers that get their memory here.
  std::vector<kernel::BufferId> placed;
  // The slots of all symbols that the phase depends on.
  std::vector<int> key;

  std::vector<Lifetime> temporaries;  // of a Segment
  std::unique_ptr<Routine> routine;   // of a Segment
  int slot = -1;                      // of a Bind
  std::vector<Schedule> nested;       // of an If (then, else) or a While (condition, body)
};

struct Schedule {
  const Plan* plan = nullptr;
  // By BufferId: the constants that a stage other than a segment reads.
  std::vector<Memory> resident;
  // The state buffers, each with its place in Executable::states().
  std::vector<std::pair<kernel::BufferId, int>> states;
  std::vector<Phase> phases;
};

class Executable {
 public:
  // `network` is planned as it is, and is not needed afterwards.
  Executable(const Network& network, std::shared_ptr<Backend> backend, WeightLoader& loader);
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;

  Backend& backend() const { return *backend_; }
  const Plan& plan() const { return plan_; }
  const Schedule& schedule() const { return schedule_; }
  const Shape& symbols() const { return slots_.symbols(); }  // by slot
  const InputBinder& inputs() const { return inputs_; }
  // Their memory belongs to a session, and comes with each call.
  const std::vector<const kernel::Buffer*>& states() const { return states_; }
  bool is_random() const { return is_random_; }
  // Stands in for the memory of an empty tensor.
  void* placeholder() const { return placeholder_.get(); }

 private:
  using Symbols = std::set<Expr, ExprOrder>;

  Schedule compile(const Plan& plan, Symbols known, std::vector<Guard> guards, WeightLoader& loader);
  void compile_stage(const Plan& plan, Phase& phase, Symbols& known, Constants constants,
                     WeightLoader& loader);
  void list_state(Schedule& schedule);

  std::shared_ptr<Backend> backend_;
  Plan plan_;
  Slots slots_;
  InputBinder inputs_;
  Memory placeholder_;
  std::vector<const kernel::Buffer*> states_;
  bool is_random_ = false;
  Schedule schedule_;
};

// The buffers that an If or a While gives; none for any other stage.
std::span<const kernel::BufferId> results_of(const Stage& stage);

}  // namespace kilnrt
#pragma GCC visibility pop
