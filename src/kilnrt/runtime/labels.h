// The parts of an engine in the model's own terms: what its results are called, and what a step works on.
#pragma once  // internal

#include "kilnrt/plan/plan.h"
#include "kilnrt/runtime/model.h"

#pragma GCC visibility push(default)
namespace kilnrt {

// For each of the network's outputs, the keys and positions that lead to it in the model's result, as in
// "logits" or "0.boxes". One that no key leads to is "output_N". The names all differ.
std::vector<std::string> output_names(const Model& model);

class ModulePaths {
 public:
  explicit ModulePaths(const Model& model);
  // Those of the nodes in a step's name, each once.
  std::vector<std::string> of_step(const std::string& name) const;

 private:
  std::map<std::string, std::string> by_node_;
};

// The types of the tensors that a step reads, and of those that it leaves behind.
std::vector<Type> inputs_of(const Plan& plan, const kernel::Step& step);
std::vector<Type> outputs_of(const Plan& plan, const kernel::Step& step);

}  // namespace kilnrt
#pragma GCC visibility pop
