#include "kilnrt/runtime/engine.h"

#include <algorithm>
#include <exception>

#include "kilnrt/base/error.h"
#include "kilnrt/runtime/methods.h"
#include "kilnrt/runtime/session.h"
#include "kilnrt/runtime/version.h"
#include "kilnrt/runtime/weights/held.h"

namespace kilnrt {
namespace {

struct HostOutputs : OutputAllocator {
  std::vector<HostTensor> tensors;

  Place allocate(int port, DType dtype, std::span<const int64_t> shape) override {
    if (tensors.size() <= port) tensors.resize(port + 1);
    tensors[port] = HostTensor::empty(dtype, shape);
    return tensors[port].view().place;
  }
};

void prepare_in(Version::Method& method, std::span<const TensorView> inputs, const Session& session) {
  std::vector<void*> state;
  session.addresses_of(method.states, state);
  ContextPool::Loan context(method.pool, nullptr);
  context->prepare(inputs, state);
  context.finished();
}

bool has_static_inputs(const Model& model) {
  return std::ranges::all_of(model.network->inputs(), [](Value input) { return is_static(input.shape()); });
}

void prepare_static_methods(Version& version, const Session& session) {
  for (size_t i = 0; i < version.methods.size(); ++i) {
    if (!has_static_inputs(version.models[i])) continue;
    const Values& inputs = version.models[i].network->inputs();
    std::vector<HostTensor> types;
    for (const Value input : inputs) types.push_back({input.dtype(), evaluate(input.shape(), {})});
    prepare_in(version.methods[i], views_of(types), session);
  }
}

}  // namespace

// What all handles share.
struct Engine::Core {
  std::shared_ptr<Version> version() {
    const std::lock_guard lock(version_mutex);
    return current;
  }

  EngineOptions options;
  std::shared_ptr<Backend> backend;
  std::vector<std::string> names;
  std::vector<bool> uses_state;  // by method
  LongMutex refit_mutex;
  BriefMutex version_mutex;
  std::shared_ptr<Version> current;
  std::vector<std::vector<Type>> tuned_for;  // by method, under the same mutex
};

Engine::Engine(Model model, EngineOptions options, std::string_view cache)
    : Engine(with_methods({std::move(model)}, std::move(options), cache)) {}

Engine Engine::with_methods(std::vector<Model> methods, EngineOptions options, std::string_view cache) {
  Engine engine;
  Core& core = *(engine.core_ = std::make_shared<Core>());
  core.backend = make_backend(options.device, options.backend);
  if (!cache.empty()) core.backend->import_cache(cache);
  methods = hold_weights(join_methods(std::move(methods)), options.share_weights);
  for (const Model& method : methods) {
    core.names.push_back(method.name);
    core.tuned_for.push_back(method.tuned_for);
    core.uses_state.push_back(false);
    for_each_layer(*method.network, [&](const Layer& layer) {
      if (std::holds_alternative<op::State>(layer.op)) core.uses_state.back() = true;
    });
  }
  core.current = std::make_shared<Version>(std::move(methods), core.backend, options);
  engine.session_ = std::make_shared<Session>(core.backend, core.current->states);
  if (options.progress) options.progress("tuning");
  prepare_static_methods(*core.current, *engine.session_);
  core.options = std::move(options);
  core.options.progress = {};
  core.options.keep_weights_apart = core.current->keeps_weights_apart;
  return engine;
}

const std::vector<std::string>& Engine::method_names() const { return core_->names; }

Engine Engine::method(std::string_view name) const {
  Engine other = *this;
  other.method_ = std::ranges::find(core_->names, name) - core_->names.begin();
  require<InputError>(other.method_ < core_->names.size(), "the engine has no method '", name, "'; it has ",
                      join(core_->names));
  return other;
}

Engine Engine::session() const {
  Engine other = *this;
  other.session_ = std::make_shared<Session>(core_->backend, core_->version()->states);
  return other;
}

const EngineOptions& Engine::options() const { return core_->options; }

Backend& Engine::backend() const { return *core_->backend; }

std::shared_ptr<const Model> Engine::model() const {
  const std::shared_ptr<Version> version = core_->version();
  std::shared_ptr<const Model>& known = version->methods[method_].on_host;
  if (const std::lock_guard lock(core_->version_mutex); known) return known;
  const auto fetched = std::make_shared<const Model>(with_host_weights({version->models[method_]}).front());
  const std::lock_guard lock(core_->version_mutex);
  return known ? known : known = fetched;
}

std::shared_ptr<const Model> Engine::held_model() const {
  const std::shared_ptr<Version> version = core_->version();
  return {version, &version->models[method_]};
}

std::unique_ptr<Network> Engine::optimized_network() const { return core_->version()->optimized(method_); }

std::shared_ptr<const Executable> Engine::executable() const {
  return core_->version()->methods[method_].pool.executable();
}

// --- Calls

void Engine::run(std::span<const TensorView> inputs, OutputAllocator& outputs, const CallOptions& options) {
  if (!core_->uses_state[method_]) {
    const std::shared_ptr<Version> version = core_->version();
    return ContextPool::Loan(version->methods[method_].pool, options.stream)
        ->run(inputs, outputs, {}, options);
  }
  const std::lock_guard turn(session_->turn);
  const std::shared_ptr<Version> version = core_->version();
  Version::Method& method = version->methods[method_];
  session_->addresses_of(method.states, session_->call_addresses);
  session_->before_call(options.stream);
  const ContextPool::Loan context(method.pool, options.stream, session_->memory());
  try {
    context->run(inputs, outputs, session_->call_addresses, options);
  } catch (...) {
    // Some of its steps may be queued.
    if (!context.is_captured()) session_->after_call(options.stream);
    throw;
  }
  if (!context.is_captured()) session_->after_call(options.stream);
}

std::vector<HostTensor> Engine::run(const std::vector<HostTensor>& inputs, const CallOptions& options) {
  HostOutputs outputs;
  run(views_of(inputs), outputs, options);
  return std::move(outputs.tensors);
}

void Engine::prepare(std::span<const TensorView> inputs) {
  const std::shared_ptr<Version> version = core_->version();
  prepare_in(version->methods[method_], inputs, *session_);
  if (has_static_inputs(version->models[method_])) return;
  std::vector<Type> types;
  for (const TensorView& input : inputs)
    types.push_back({input.dtype, {input.shape.begin(), input.shape.end()}});
  const std::lock_guard lock(core_->version_mutex);
  core_->tuned_for[method_].swap(types);
}

std::vector<Type> Engine::tuned_for() const {
  const std::lock_guard lock(core_->version_mutex);
  return core_->tuned_for[method_];
}

void Engine::synchronize(Stream stream) {
  const std::shared_ptr<Version> version = core_->version();
  std::exception_ptr fault;
  for (Version::Method& method : version->methods) {
    try {
      method.pool.synchronize(stream);
    } catch (const InputError&) {
      fault = std::current_exception();
    }
  }
  if (fault) std::rethrow_exception(fault);
}

// --- Weights and state

std::vector<StateInfo> Engine::states() const {
  const std::shared_ptr<Version> version = core_->version();
  std::vector<StateInfo> listed;
  std::set<size_t> seen;
  for (const Version::Method& method : version->methods) {
    for (const size_t index : method.states) {
      if (seen.insert(index).second) listed.push_back(version->states[index]);
    }
  }
  return listed;
}

Weights Engine::state() const {
  const std::lock_guard turn(session_->turn);
  const std::vector<StateInfo> all = core_->version()->states;
  Weights values;
  for (size_t i = 0; i < all.size(); ++i) {
    if (!all[i].name.empty()) values[all[i].name] = session_->read(i, all[i].type);
  }
  return values;
}

std::vector<Model> Engine::held_models(bool as_they_are) const {
  if (!as_they_are) return core_->version()->models;
  const std::lock_guard turn(session_->turn);
  const std::shared_ptr<Version> version = core_->version();
  WeightBytes present;
  for (size_t i = 0; i < version->states.size(); ++i) {
    const auto& [name, type, initial] = version->states[i];
    if (name.empty()) continue;
    present[name] = {type, session_->value(i, type)};
  }
  return present.empty() ? version->models : replace_weights(version->models, present);
}

void Engine::reset_state() {
  const std::lock_guard turn(session_->turn);
  const std::vector<StateInfo> all = core_->version()->states;
  for (size_t i = 0; i < all.size(); ++i) session_->write(i, all[i].initial);
}

void Engine::refit(const Weights& weights) { refit_from(weight_bytes(weights)); }

void Engine::refit_from(const WeightBytes& weights) {
  const std::lock_guard only_refit(core_->refit_mutex);
  rebuild(weights, weight_budget());
}

void Engine::set_weight_budget(std::optional<size_t> bytes) {
  const std::lock_guard only_refit(core_->refit_mutex);
  if (bytes != weight_budget()) rebuild({}, bytes);
}

std::optional<size_t> Engine::weight_budget() const { return core_->version()->weight_budget; }

size_t Engine::streamable_bytes() const { return core_->version()->streamable_bytes; }

void Engine::rebuild(const WeightBytes& weights, std::optional<size_t> weight_budget) {
  const std::shared_ptr<Version> old = core_->version();
  // The weights are about to be held twice.
  for (Version::Method& method : old->methods) method.pool.shrink();
  EngineOptions wanted = options();
  wanted.weight_budget = weight_budget;
  const auto fresh = std::make_shared<Version>(
      hold_weights(replace_weights(old->models, weights), options().share_weights, &old->models),
      core_->backend, wanted);
  require<InputError>(fresh->states.size() == old->states.size(), "several states have one name");
  prepare_static_methods(*fresh, *session_);

  // State that was given no new value goes on from where it was.
  const std::lock_guard turn(session_->turn);
  for (size_t i = 0; i < fresh->states.size(); ++i) {
    if (fresh->states[i].initial != old->states[i].initial) session_->write(i, fresh->states[i].initial);
  }
  const std::lock_guard lock(core_->version_mutex);
  core_->current = fresh;
}

}  // namespace kilnrt
