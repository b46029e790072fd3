// Operators that hold graphs: regions, branches and loops.
#include <algorithm>
#include <utility>

#include "kilnrt/convert/common.h"
#include "kilnrt/convert/scope.h"

namespace kilnrt {
namespace {

using Data = std::vector<Datum>;

Datum list_of(Data items) {
  Datum list = Values();
  list.items = std::move(items);
  return list;
}

const aten::Graph& graph_at(const Call& c, size_t position) {
  if (c.at(position).graph == nullptr) refuse("argument ", position, " must be a graph");
  return *c.at(position).graph;
}

// A region's graph is converted in line. The arguments after it are its inputs.
Datum region(const Call& c, size_t position) {
  Data inputs;
  for (size_t i = 0; i < c.count(); ++i) {
    const Datum& argument = c.at(i);
    if (i > position) inputs.push_back(argument);
  }
  return list_of(c.scope().run(graph_at(c, position), inputs));
}

Datum autocast_region(const Call& c) {
  constexpr size_t enabled = 2, graph = 4;
  Scope& scope = c.scope();
  const bool is_on = c.at(enabled).integer != 0;
  const bool outer = std::exchange(scope.autocast, scope.autocast || is_on);
  // Models turn autocast off around what a half type would spoil.
  const bool stayed = std::exchange(scope.stays_float32, !is_on);
  Datum results = region(c, graph);
  scope.autocast = outer;
  scope.stays_float32 = stayed;
  return results;
}

// A graph as a network of its own. It takes the operands that are values; sizes it sees as they are.
struct Nested {
  Nested(const Call& c, const aten::Graph& graph, const Data& operands) {
    network->origin = c.network().origin;
    Scope scope(c.scope(), *network);
    Data inputs = operands;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!inputs[i].value) continue;
      inputs[i].value = input(*network, "", inputs[i].value.type());
      if (inputs[i].kind != Datum::Kind::tensor) continue;
      const auto found = graph.values.find(graph.inputs.at(i).text);
      const aten::Meta* meta = found == graph.values.end() ? nullptr : &found->second;
      if (meta != nullptr && meta->kind == aten::Meta::Kind::integer) {
        inputs[i] = scope.settle(size_from(inputs[i].value), meta->value);
      } else {
        Layout layout = operands[i].tensor != nullptr ? operands[i].tensor->layout() : Layout();
        layout.traced = meta;
        inputs[i] = scope.own(inputs[i].value, layout);
      }
    }
    for (const Datum& output : scope.run(graph, inputs)) {
      if (output.tensor != nullptr) scope.memory().observe(*output.tensor, *network);
      network->outputs.push_back(value_of(*network, output, output.element_type()));
    }
    for (const Datum& operand : inputs) {
      refuse_unless(operand.tensor == nullptr || !operand.tensor->written(),
                    "its graph writes to an operand");
    }
  }

  std::shared_ptr<Network> network = std::make_shared<Network>();
};

Values values_among(const Data& operands) {
  Values values;
  for (const Datum& operand : operands) {
    if (operand.value) values.push_back(operand.value);
  }
  return values;
}

bool binds_its_sizes(const Network& network, const Shape& shape) {
  for (const Layer& layer : network.layers()) {
    const auto* bind = std::get_if<op::Bind>(&layer.op);
    for (const Expr& size : shape) {
      if (bind != nullptr && depends_on(size, bind->symbol)) return true;
    }
  }
  return false;
}

Datum results_of(const Call& c, Value layer, const Network& network) {
  Data results;
  for (const Value output : network.outputs) {
    const size_t index = results.size();
    const Value value = c.network().add(op::Result{static_cast<int>(index)}, {layer}, output.type());
    const aten::Meta* meta = c.recorded_result(index);
    const aten::Meta::Kind kind = meta != nullptr ? meta->kind : aten::Meta::Kind::tensor;
    if (kind == aten::Meta::Kind::tensor) results.emplace_back(value);
    if (kind == aten::Meta::Kind::integer) results.emplace_back(size_from(value));
    if (kind == aten::Meta::Kind::boolean) results.push_back(Datum::boolean(size_from(value, {0, 1})));
    if (kind == aten::Meta::Kind::real) results.push_back(Datum::real(value));
  }
  return list_of(results);
}

Datum branch(const Call& c) {
  const Value condition = reshape(value_of(c.network(), c.at(0), DType::boolean), {});
  const Data& operands = c.at(3).items;
  const Nested first(c, graph_at(c, 1), operands), second(c, graph_at(c, 2), operands);

  // Where the branches' sizes differ, both are restated as the size of whichever runs.
  std::optional<Expr> taken = c.at(0).is_number() ? std::optional(c.at(0).integer) : std::nullopt;
  for (size_t i = 0; i < first.network->outputs.size(); ++i) {
    Value &a = first.network->outputs[i], &b = second.network->outputs.at(i);
    refuse_unless(!binds_its_sizes(*first.network, a.shape()) && !binds_its_sizes(*second.network, b.shape()),
                  "the size of a result depends on data within a branch");
    if (a.shape() == b.shape()) continue;
    if (!taken) taken = size_from(condition, {0, 1});
    Shape grow_a, grow_b;
    for (int axis = 0; axis < a.rank(); ++axis) {
      const Expr size = choose(*taken, a.size(axis), b.size(axis));
      grow_a.push_back(size - a.size(axis));
      grow_b.push_back(size - b.size(axis));
    }
    a = pad(a, Shape(a.rank(), 0), grow_a, 0);
    b = pad(b, Shape(b.rank(), 0), grow_b, 0);
  }
  Values inputs = values_among(operands);
  inputs.insert(inputs.begin(), condition);
  return results_of(c, c.network().add(op::If{first.network, second.network}, inputs, {}), *first.network);
}

bool is_random(const Network& network) {
  return std::ranges::any_of(network.layers(), [](const Layer& layer) {
    const auto* branches = std::get_if<op::If>(&layer.op);
    if (branches != nullptr) return is_random(*branches->then_branch) || is_random(*branches->else_branch);
    return std::holds_alternative<op::Seed>(layer.op);
  });
}

Datum loop(const Call& c) {
  Data operands = c.at(2).items;
  for (Datum& carried : operands) {
    // An integer goes round the loop as a tensor, and each turn reads it back.
    if (carried.kind == Datum::Kind::integer) carried = size_value(c.network(), carried.integer);
    refuse_unless(carried.kind == Datum::Kind::tensor, "a loop can carry only tensors and integers");
  }
  operands.insert(operands.end(), c.at(3).items.begin(), c.at(3).items.end());
  const Nested condition(c, graph_at(c, 0), operands), body(c, graph_at(c, 1), operands);
  refuse_unless(!is_random(*condition.network) && !is_random(*body.network),
                "a random operator in a loop would draw the same numbers on every turn");
  Value& goes_on = condition.network->outputs.at(0);
  goes_on = reshape(cast(goes_on, DType::boolean), {});
  const Value layer = c.network().add(op::While{condition.network, body.network}, values_among(operands), {});
  return results_of(c, layer, *body.network);
}

}  // namespace

Rows control_converters() {
  return {
      {"higher_order::wrap_with_set_grad_enabled", [](const Call& c) { return region(c, 1); }},
      {"higher_order::wrap_with_autocast", autocast_region},
      {"higher_order::cond", branch},
      {"higher_order::while_loop", loop},
  };
}

}  // namespace kilnrt
