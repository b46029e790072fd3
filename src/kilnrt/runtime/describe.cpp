#include "kilnrt/runtime/describe.h"

#include <charconv>
#include <nlohmann/json.hpp>

#include "kilnrt/base/error.h"
#include "kilnrt/runtime/labels.h"

namespace kilnrt {
namespace {

using Json = nlohmann::json;

Json describe_type(const Type& type) {
  Json shape = Json::array();
  for (const Expr& size : type.shape)
    shape.push_back(size.is_constant() ? Json(size.value()) : Json(str(size)));
  return {{"dtype", name_of(type.dtype)}, {"shape", shape}};
}

Json describe_types(const std::vector<Type>& types) {
  Json list = Json::array();
  for (const Type& type : types) list.push_back(describe_type(type));
  return list;
}

Json describe_tensor(const std::string& name, const Type& type) {
  Json tensor = describe_type(type);
  tensor["name"] = name;
  tensor["min_shape"] = tensor["max_shape"] = Json::array();
  for (const Expr& size : type.shape) {
    const Range range = size.range();
    tensor["min_shape"].push_back(std::max<int64_t>(range.min, 0));
    tensor["max_shape"].push_back(range.max == Range::unbounded ? Json() : Json(range.max));
  }
  return tensor;
}

Json describe_ports(const std::vector<Port>& ports) {
  constexpr const char* kinds[] = {"tensor", "number", "constant", "complex"};
  Json list = Json::array();
  for (const Port& port : ports) {
    Json entry = {{"kind", kinds[static_cast<int>(port.kind)]}, {"name", port.name}};
    if (const auto* flag = std::get_if<bool>(&port.constant)) entry["value"] = *flag;
    if (const auto* integer = std::get_if<int64_t>(&port.constant)) entry["value"] = *integer;
    if (const auto* text = std::get_if<std::string>(&port.constant)) entry["value"] = *text;
    if (const auto* real = std::get_if<double>(&port.constant)) {
      // As text, because JSON has no infinity.
      char digits[32];
      entry["float"] = std::string(digits, std::to_chars(digits, std::end(digits), *real).ptr);
    }
    list.push_back(std::move(entry));
  }
  return list;
}

void describe_steps(const Plan& plan, const ModulePaths& modules, int depth, Json& steps) {
  const auto add = [&](std::string_view kind, const std::string& name, const kernel::Step* step = nullptr) {
    steps.push_back({{"kind", kind},
                     {"name", name},
                     {"epilogue", step != nullptr && step->epilogue},
                     {"depth", depth},
                     {"modules", modules.of_step(name)},
                     {"inputs", step != nullptr ? describe_types(inputs_of(plan, *step)) : Json::array()},
                     {"outputs", step != nullptr ? describe_types(outputs_of(plan, *step)) : Json::array()}});
  };
  for (const Stage& stage : plan.stages) {
    if (const auto* segment = std::get_if<stage::Segment>(&stage)) {
      for (const kernel::Step& step : segment->steps) add(kind_of(step), step.name, &step);
    } else if (const auto* bind = std::get_if<stage::Bind>(&stage)) {
      add("bind", str(bind->symbol));
    } else if (const auto* branch = std::get_if<stage::If>(&stage)) {
      add("if", "");
      describe_steps(*branch->then_branch, modules, depth + 1, steps);
      add("else", "");
      describe_steps(*branch->else_branch, modules, depth + 1, steps);
    } else {
      add("while", "");
      describe_steps(*std::get<stage::While>(stage).condition, modules, depth + 1, steps);
      add("do", "");
      describe_steps(*std::get<stage::While>(stage).body, modules, depth + 1, steps);
    }
  }
}

size_t arena_size(const Schedule& schedule, const SymbolValues& sizes) {
  size_t size = 0;
  for (const Phase& phase : schedule.phases) {
    size = std::max(size, lay_out(*schedule.plan, phase.temporaries, sizes).size);
    for (const Schedule& nested : phase.nested) size = std::max(size, arena_size(nested, sizes));
  }
  return size;
}

// With every size at its maximum; null if one has none.
Json largest_arena(const Executable& executable) {
  SymbolValues sizes;
  for (const Expr& symbol : executable.symbols()) {
    if (symbol.range().max != Range::unbounded) sizes[symbol] = symbol.range().max;
  }
  try {
    return arena_size(executable.schedule(), sizes);
  } catch (const Error&) {
    return {};
  }
}

Json describe_memory(const Engine& engine, const Executable& executable) {
  std::set<const void*> seen;
  size_t weights = 0;
  size_t state = 0;
  for (const Model& model : engine.held_models()) {
    for_each_layer(*model.network, [&](const Layer& layer) {
      const auto* constant = std::get_if<op::Constant>(&layer.op);
      if (constant != nullptr && seen.insert(constant->bytes.data.get()).second)
        weights += constant->bytes.size;
    });
  }
  for (const StateInfo& each : engine.states()) state += each.initial.size;
  const std::optional<size_t> budget = engine.weight_budget();
  return {{"weights", weights},
          {"state", state},
          {"arena", largest_arena(executable)},
          {"streamable", engine.streamable_bytes()},
          {"weight_budget", budget ? Json(*budget) : Json()}};
}

bool depends_on_data(const Values& outputs, const Shape& input_symbols) {
  for (const Value output : outputs) {
    for (const Expr& size : output.shape()) {
      for (const Expr& symbol : symbols_of(size)) {
        if (std::ranges::count(input_symbols, symbol) == 0) return true;
      }
    }
  }
  return false;
}

std::string summary_of(const Engine& engine) {
  const std::shared_ptr<const Model> model = engine.held_model();
  const std::shared_ptr<const Executable> executable = engine.executable();
  const Network& network = *model->network;
  const Signature& signature = model->signature;
  Json json = {{"device", str(engine.options().device)},
               {"method", model->name},
               {"methods", engine.method_names()},
               {"random", executable->is_random()},
               {"data_dependent", depends_on_data(network.outputs, executable->inputs().symbols())},
               {"memory", describe_memory(engine, *executable)}};
  json["inputs"] = json["outputs"] = json["state"] = json["steps"] = Json::array();
  for (int port = 0; port < network.inputs().size(); ++port) {
    const Value input = network.inputs()[port];
    json["inputs"].push_back(describe_tensor(input.as<op::Input>()->name, input.type()));
    json["inputs"].back()["updated"] = executable->inputs().is_updated(port);
  }
  const std::vector<std::string> own_names = output_names(*model);
  for (size_t port = 0; port < network.outputs.size(); ++port) {
    json["outputs"].push_back(describe_tensor(str("output_", port), network.outputs[port].type()));
    json["outputs"].back()["own_name"] = own_names[port];
  }
  json["tuned_for"] = describe_types(engine.tuned_for());
  for (const StateInfo& state : engine.states())
    json["state"].push_back(describe_tensor(state.name, state.type));
  describe_steps(executable->plan(), ModulePaths(*model), 0, json["steps"]);
  json["signature"] = {{"inputs", describe_ports(signature.inputs)},
                       {"outputs", describe_ports(signature.outputs)},
                       {"in_spec", signature.in_spec},
                       {"out_spec", signature.out_spec},
                       {"argument_names", signature.argument_names},
                       {"input_layouts", signature.input_layouts}};
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

std::string describe(const Engine& engine, std::string_view what) {
  if (what == "json") return summary_of(engine);
  if (what == "network") return str(*engine.held_model()->network);
  if (what == "optimized") return str(*engine.optimized_network());
  if (what == "plan") return str(engine.executable()->plan());
  if (what == "dot") return draw(engine.executable()->plan());
  fail<InputError>("cannot describe '", what, "': use json, network, optimized, plan or dot");
}

}  // namespace kilnrt
