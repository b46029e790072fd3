// A model compiled for one device. Any number of threads and streams may use an engine at once.
#pragma once

#include "kilnrt/runtime/device.h"
#include "kilnrt/runtime/execution/pool.h"
#include "kilnrt/runtime/model.h"

#pragma GCC visibility push(default)
namespace kilnrt {

// Is told each part of a build as it starts, such as "optimizing".
using Progress = std::function<void(std::string_view)>;

struct EngineOptions {
  Device device;
  BackendOptions backend = {};
  Progress progress = {};
  // Whether borrowed weights are read in place where they can be, and so must outlive the engine,
  // unchanged. The copies that it does make serve all such engines with weights of the same values.
  bool share_weights = false;
  // Whether projections of one input stay separate products. A build turns it on if joining them would hold
  // a weight twice.
  bool keep_weights_apart = false;
  // On a GPU, the most bytes of streamable weights that stay there. The others are kept in page-locked host
  // memory, and come over in each call. This is the first budget: see Engine::set_weight_budget.
  std::optional<size_t> weight_budget = {};
};

// A buffer that a model changes from call to call.
struct StateInfo {
  std::string name;
  Type type;
  Bytes initial;
};

class Session;

// An engine has methods, which share its weights, and sessions, each with state of its own. This is a
// handle on one method in one session. The engine lasts while any handle does.
class Engine {
 public:
  // Optimizes, plans, compiles and tunes. `cache` is what Backend::export_cache gave in an earlier build.
  Engine(Model model, EngineOptions options, std::string_view cache = {});
  // The handle is on the first method. Weights and state of one name are held once, and it is an
  // InputError if the models disagree about them.
  static Engine with_methods(std::vector<Model> methods, EngineOptions options, std::string_view cache = {});

  const std::vector<std::string>& method_names() const;
  // Another method in the same session. Throws InputError if there is none of that name.
  Engine method(std::string_view name) const;
  // The same method in a new session, whose state is as reset_state() leaves it. Calls in one session that
  // use state take turns; those in different sessions run side by side.
  Engine session() const;

  // Takes the network's inputs, in order. On a GPU it only queues the work, unless sizes or branches
  // depend on data or a result is wanted on the host. Throws InputError if the inputs do not fit; a bad
  // index or a failed assertion is one too, which a GPU reports as synchronize() says.
  void run(std::span<const TensorView> inputs, OutputAllocator& outputs, const CallOptions& options = {});
  // The same for tensors on the host, whatever the device.
  std::vector<HostTensor> run(const std::vector<HostTensor>& inputs, const CallOptions& options = {});

  // Does now the tuning that the first call with these types and shapes would do.
  void prepare(std::span<const TensorView> inputs);
  // The inputs of the latest prepare(), here or before the engine was saved. None if their sizes are fixed.
  std::vector<Type> tuned_for() const;
  // Waits for the stream, and throws InputError if a call on it met a bad index or a failed assertion.
  // Otherwise the method's first call on the stream that starts after the fault throws it, and does not run.
  void synchronize(Stream stream = nullptr);

  // Replaces some weights or state, for all methods and sessions. On any error the engine stays as it was.
  // New state goes to this session at once, and to the others when they are reset. The engine may keep the
  // tensors' memory, which must not change afterwards.
  void refit(const Weights& weights);
  // The same for weights from borrow_weights().
  void refit_from(const WeightBytes& weights);
  // Moves weights between the GPU and the host, for all methods and sessions. It costs as much as a refit.
  void set_weight_budget(std::optional<size_t> bytes);
  std::optional<size_t> weight_budget() const;
  // The least budget under which nothing is streamed. On the CPU it is 0.
  size_t streamable_bytes() const;
  // Of all methods.
  std::vector<StateInfo> states() const;
  // A copy of this session's.
  Weights state() const;
  // Gives it the values that it had when the engine was built, loaded or refitted with them.
  void reset_state();

  const EngineOptions& options() const;
  Backend& backend() const;
  // With its weights on the host. The first call reads them back, and they then stay until the next refit.
  std::shared_ptr<const Model> model() const;
  // The same with its weights where the engine holds them: read each through Bytes::on_host.
  std::shared_ptr<const Model> held_model() const;
  // Those of all methods. With `as_they_are`, this session's state stands for the initial one.
  std::vector<Model> held_models(bool as_they_are = false) const;
  std::unique_ptr<Network> optimized_network() const;
  std::shared_ptr<const Executable> executable() const;

 private:
  struct Core;

  Engine() = default;
  // With the refit mutex held.
  void rebuild(const WeightBytes& weights, std::optional<size_t> weight_budget);

  std::shared_ptr<Core> core_;
  std::shared_ptr<Session> session_;
  size_t method_ = 0;
};

}  // namespace kilnrt
#pragma GCC visibility pop
