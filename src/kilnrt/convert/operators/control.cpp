// Operators that hold graphs: regions, branches and loops.
#include <algorithm>
#include <utility>

#include "kilnrt/convert/common.h"
#include "kilnrt/convert/graphs.h"
#include "kilnrt/convert/scope.h"

namespace kilnrt {
namespace {

Datum list_of(Data items) {
  Datum list = Values();
  list.items = std::move(items);
  return list;
}

// A region's graph is converted in line. The arguments after itare its inputs.
Datum region(const Call& c, size_t position) {
  Data inputs;
  for (size_t i = 0; i < c.count(); ++i) {
    const Datum& argument = c.at(i);
    if (i > position) inputs.push_back(argument);
  }
  return list_of(c.scope().run(graph_in(c.at(position)), inputs));
}

// One graph may serve several calls, and a size that depends on data is then another in each.
Datum nested_region(const Call& c) {
  Scope scope(c.scope(), c.network());
  c.at(1);  // its name
  Data inputs;
  for (size_t i = 2; i < c.count(); ++i) inputs.push_back(c.at(i));
  Data results = scope.run(graph_in(c.at(0)), inputs);
  // PyTorch lets no result be a view of an operand, and a view would outlive the scope.
  for (Datum& result : results) {
    if (result.tensor != nullptr) scope.memory().observe(*std::exchange(result.tensor, nullptr), c.network());
  }
  return list_of(results);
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

bool is_bound_in(const Network& network, const Expr& size) {
  return std::ranges::any_of(network.layers(), [&](const Layer& layer) {
    const auto* bind = std::get_if<op::Bind>(&layer.op);
    return bind != nullptr && depends_on(size, bind->symbol);
  });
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

struct Branches {
  explicit Branches(const Call& c)
      : condition(reshape(value_of(c.network(), c.at(0), DType::boolean), {})),
        operands(c.at(3).items),
        sides{Nested(c, graph_in(c.at(1)), operands).network,
              Nested(c, graph_in(c.at(2)), operands).network} {
    refuse_unless(sides[0]->outputs.size() == sides[1]->outputs.size(),
                  "the branches differ in their results");
  }

  Value add() const {
    Values inputs = values_among(operands);
    inputs.insert(inputs.begin(), condition);
    return condition.network().add(op::If{sides[0], sides[1]}, inputs, {});
  }

  Value condition;
  Data operands;
  std::array<std::shared_ptr<Network>, 2> sides;
};

// A size that a branch learns from data must be known outside before the result is made. So the branch runs
// twice, and the first time only as far as it takes to give that size.
Shape measure(const Call& c, const std::vector<std::pair<size_t, int>>& places) {
  if (places.empty()) return {};
  const Branches first_run(c);
  for (const auto& side : first_run.sides) {
    Values sizes;
    for (const auto& [output, axis] : places)
      sizes.push_back(size_value(*side, side->outputs[output].size(axis)));
    side->outputs = sizes;
  }
  const Value layer = first_run.add();
  Shape sizes;
  for (int i = 0; i < places.size(); ++i)
    sizes.push_back(size_from(c.network().add(op::Result{i}, {layer}, {DType::i64, {}}), {.min = 0}));
  return sizes;
}

Datum branch(const Call& c) {
  const Branches branches(c);
  Network &first = *branches.sides[0], &second = *branches.sides[1];
  // Where the branches' sizes differ, both are restated as the size of whichever runs.
  std::optional<Expr> taken = c.at(0).is_number() ? std::optional(c.at(0).integer) : std::nullopt;
  std::vector<Shape> shapes;
  std::vector<std::pair<size_t, int>> from_data;
  for (size_t i = 0; i < first.outputs.size(); ++i) {
    shapes.push_back(first.outputs[i].shape());
    for (int axis = 0; axis < first.outputs[i].rank(); ++axis) {
      const Expr a = first.outputs[i].size(axis), b = second.outputs[i].size(axis);
      if (is_bound_in(first, a) || is_bound_in(second, b)) {
        from_data.emplace_back(i, axis);
      } else if (a != b) {
        if (!taken) taken = size_from(branches.condition, {0, 1});
        shapes[i][axis] = choose(*taken, a, b);
      }
    }
  }
  const Shape measured = measure(c, from_data);
  for (size_t i = 0; i < measured.size(); ++i) shapes[from_data[i].first][from_data[i].second] = measured[i];
  for (const auto& side : branches.sides) {
    for (size_t i = 0; i < shapes.size(); ++i) {
      Value& x = side->outputs[i];
      Shape growth;
      for (int axis = 0; axis < x.rank(); ++axis) growth.push_back(shapes[i].at(axis) - x.size(axis));
      x = pad(x, Shape(x.rank(), 0), growth, 0);
    }
  }
  return results_of(c, branches.add(), first);
}

Datum loop(const Call& c) {
  Data operands = c.at(2).items;
  for (Datum& carried : operands) {
    // An integer goes round the loop as a tensor, and each turn reads it back.
    if (carried.kind == Datum::Kind::integer) carried = size_value(c.network(), carried.integer);
    refuse_unless(carried.kind == Datum::Kind::tensor, "a loop can carry only tensors and integers");
  }
  operands.insert(operands.end(), c.at(3).items.begin(), c.at(3).items.end());
  const Nested condition(c, graph_in(c.at(0)), operands), body(c, graph_in(c.at(1)), operands);
  refuse_if_random(*condition.network);
  refuse_if_random(*body.network);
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
      {"higher_order::invoke_subgraph", nested_region},
      {"higher_order::cond", branch},
      {"higher_order::while_loop", loop},
  };
}

}  // namespace kilnrt
