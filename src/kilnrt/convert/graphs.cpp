#include "kilnrt/convert/graphs.h"

#include <algorithm>

#include "kilnrt/convert/scope.h"

namespace kilnrt {
namespace {

const aten::Meta* input_meta(const aten::Graph& graph, size_t index) {
  refuse_unless(index < graph.inputs.size(), "a graph takes only ", graph.inputs.size(), " inputs");
  const auto found = graph.values.find(graph.inputs[index].text);
  return found == graph.values.end() ? nullptr : &found->second;
}

bool is_random(const Network& network) {
  return std::ranges::any_of(network.layers(), [](const Layer& layer) {
    const auto* branches = std::get_if<op::If>(&layer.op);
    if (branches != nullptr) return is_random(*branches->then_branch) || is_random(*branches->else_branch);
    return std::holds_alternative<op::Seed>(layer.op);
  });
}

}  // namespace

const aten::Graph& graph_in(const Datum& datum) {
  if (datum.graph == nullptr) refuse("an argument must be a graph");
  return *datum.graph;
}

Values values_among(const Data& operands) {
  Values values;
  for (const Datum& operand : operands) {
    if (operand.value) values.push_back(operand.value);
  }
  return values;
}

Values run_graph(const Call& c, const aten::Graph& graph, const Values& tensors, Data others,
                 const Values& values) {
  Network& network = tensors.at(0).network();
  Scope scope(c.scope(), network);
  size_t next = 0;
  for (Datum& other : others) {
    if (other.value) other.value = values.at(next++);
  }
  Data inputs(tensors.begin(), tensors.end());
  inputs.insert(inputs.end(), others.begin(), others.end());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].kind != Datum::Kind::tensor) continue;
    inputs[i] =
        scope.own(inputs[i].value, {.traced = scope.trusted(input_meta(graph, i)), .doubt = c.node().target});
  }

  Values outputs;
  for (const Datum& output : scope.run(graph, inputs)) {
    if (output.tensor != nullptr) scope.memory().observe(*output.tensor, network);
    outputs.push_back(value_of(network, output, output.element_type()));
  }
  for (const Datum& input : inputs)
    refuse_unless(input.tensor == nullptr || !input.tensor->written(), "its graph writes to an operand");
  return outputs;
}

void forget_shapes(const Call& c, const aten::Graph& graph, size_t count) {
  for (size_t i = 0; i < count; ++i) c.scope().distrust(input_meta(graph, i));
}

void refuse_if_random(const Network& loop_body) {
  refuse_unless(!is_random(loop_body),
                "a random operator in a loop would draw the same numbers on every turn");
}

}  // namespace kilnrt
