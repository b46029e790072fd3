// An engine's methods, compiled for one set of weights. A refit makes a new version, and calls in
// progress keep the old one alive.
#pragma once  // internal

#include <deque>

#include "kilnrt/runtime/engine.h"

namespace kilnrt {

struct Version {
  struct Method {
    Method(std::shared_ptr<const Executable> executable, bool is_remote)
        : pool(std::move(executable), is_remote) {}

    ContextPool pool;
    std::vector<size_t> states;            // for each of Executable::states(), its index among the version's
    std::shared_ptr<const Model> on_host;  // if Engine::model has been asked for
  };

  // The models are joined, and their weights are held tensors. Afterwards none depends on what it came from.
  Version(std::vector<Model> held, const std::shared_ptr<Backend>& backend, const EngineOptions& options);
  Version(const Version&) = delete;
  Version& operator=(const Version&) = delete;
  ~Version();

  std::unique_ptr<Network> optimized(size_t method) const;

  std::vector<Model> models;
  std::deque<Method> methods;
  std::vector<StateInfo> states;
  bool keeps_weights_apart;
  std::optional<size_t> weight_budget;
  size_t streamable_bytes = 0;

 private:
  std::vector<std::unique_ptr<Network>> optimize_all(const Backend& backend);

  bool is_on_cpu_;
  size_t weight_bytes_ = 0;
};

}  // namespace kilnrt
