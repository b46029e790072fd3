// The edges of a program: its inputs, weights, outputs and updates.
#include "kilnrt/convert/convert.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>

#include "kilnrt/convert/complex.h"
#include "kilnrt/convert/scope.h"

namespace kilnrt {
namespace {

using aten::Argument;

// Zeros if the program does not say.
std::pair<int, int> version_of(const Program& program) {
  std::pair<int, int> version;
  char dot = 0;
  std::istringstream(program.torch_version) >> version.first >> dot >> version.second;
  return version;
}

Port::Constant constant_of(const Datum& datum) {
  if (datum.kind == Datum::Kind::none) return {};
  if (datum.kind == Datum::Kind::string) return datum.text;
  const std::optional<Scalar> number = datum.constant();
  if (!number) refuse("only tensors, numbers, strings and None can be inputs and outputs");
  if (datum.kind == Datum::Kind::boolean) return number->as_int() != 0;
  return number->is_float() ? Port::Constant(number->as_double()) : Port::Constant(number->as_int());
}

// The one symbol of a * symbol + b.
std::optional<Expr> linear_symbol(const aten::Meta::Size& size) {
  if (!size) return {};
  const std::vector<Expr::Term> terms = size->terms();
  return terms.size() == 1 && terms[0].factor.is_symbol() ? std::optional(terms[0].factor) : std::nullopt;
}

// Tied weights are one tensor, whichever name the program reaches them by.
using WeightSet = std::set<const void*>;

class Attempt {
 public:
  Attempt(const Program& program, const ConvertOptions& options, WeightSet stateful)
      : conversion{options, version_of(program)},
        stateful(std::move(stateful)),
        program_(program),
        scope_(conversion, *result.network) {
    result.signature = {
        .in_spec = program.in_spec, .out_spec = program.out_spec, .argument_names = program.argument_names};
    conversion.memory.is_rewritten = !program.input_layouts.empty();
    try {
      add_inputs();
      scope_.run(program.assumptions, inputs_);
      add_outputs(scope_.run(program.graph, inputs_, true));
      add_updates();
      result.signature.input_layouts = describe_layouts();
    } catch (const UnsupportedError& error) {
      // An output of an unsupported type has been reported where it was made.
      if (conversion.refused.empty())
        conversion.refused.push_back({{.target = "the signature"}, error.what(), -1});
    }
  }

  Converted result{std::make_unique<Network>()};
  Conversion conversion;
  WeightSet stateful;  // grows by those that the program turns out to write

 private:
  Network& network() const { return *result.network; }

  const aten::Meta& meta_of(const Argument& argument) const {
    const auto found = program_.graph.values.find(argument.text);
    require<FormatError>(found != program_.graph.values.end(), "the graph has no type for ", argument.text);
    return found->second;
  }

  const aten::Weight* weight_of(const aten::Input& input) const {
    const auto found = program_.weights.find(input.weight);
    return found == program_.weights.end() ? nullptr : &found->second;
  }

  // A size that the runtime can solve for its symbol. Any other gets a symbol of its own, and a guard later.
  Expr input_size(const aten::Meta::Size& size) {
    if (size && size->is_constant()) return *size;
    if (const auto symbol = linear_symbol(size); symbol && size) {
      scope_.settle(*symbol, symbol);
      return *size;
    }
    return derived_.emplace_back(Expr::symbol(str("d", derived_.size()), {.min = 0}), size).first;
  }

  Datum add_weight(const aten::Input& input, const aten::Meta& meta) {
    const aten::Weight* weight = weight_of(input);
    if (weight == nullptr) return scope_.stand_in(meta);
    require<FormatError>(
        weight->type.dtype == meta.dtype && std::ranges::equal(weight->type.shape, meta.sizes), "weight ",
        input.weight, " is ", weight->type, ", which is not what the graph takes");
    const void* identity = weight->bytes.data.get();
    if (!stateful.contains(identity) || weight->bytes.size == 0) {
      return scope_.own(constant(network(), weight->bytes, weight->type, input.weight), {&meta});
    }
    const auto [entry, is_new] = states_.try_emplace(identity);
    if (is_new)
      entry->second = scope_.own(state(network(), weight->bytes, weight->type, input.weight), {&meta});
    return entry->second;
  }

  Datum add_argument(const Argument& argument, const std::string& name) {
    std::vector<Port>& ports = result.signature.inputs;
    if (argument.kind != Argument::Kind::name) {
      ports.push_back({Port::Kind::constant, name, constant_of(datum_of(argument))});
      return {};
    }
    const aten::Meta& meta = meta_of(argument);
    refuse_unless(meta.unsupported.empty(), "input ", name, " has ", meta.unsupported,
                  ", which is not supported");
    if (meta.kind == aten::Meta::Kind::integer) {
      ports.push_back({Port::Kind::number, name});
      return input(network(), name, {DType::u8, {input_size(meta.value), 0}}).size(0);
    }
    refuse_unless(meta.kind == aten::Meta::Kind::tensor, "input ", name,
                  " is a float or a bool that may vary");
    Shape shape;
    for (const aten::Meta::Size& size : meta.sizes) shape.push_back(input_size(size));
    ports.push_back({meta.is_complex ? Port::Kind::complex : Port::Kind::tensor, name});
    return scope_.own(input(network(), name, {meta.dtype, shape}),
                      {.traced = &meta, .input = static_cast<int>(inputs_.size())});
  }

  void add_inputs() {
    for (size_t i = 0; i < program_.inputs.size(); ++i) {
      const aten::Input& input = program_.inputs[i];
      const Argument& argument = program_.graph.inputs.at(i);
      inputs_.push_back(input.weight.empty() ? add_argument(argument, input.name)
                                             : add_weight(input, meta_of(argument)));
    }
    for (const auto& [symbol, size] : derived_) scope_.settle(symbol, size);
  }

  void add_result(const Argument& argument, const Datum& datum) {
    std::vector<Port>& ports = result.signature.outputs;
    const std::string name = argument.kind == Argument::Kind::name ? argument.text : "";
    if (datum.kind != Datum::Kind::tensor && (!datum.is_number() || datum.constant())) {
      ports.push_back({Port::Kind::constant, name, constant_of(datum)});
      return;
    }
    const Port::Kind of_tensor =
        is_complex(argument, program_.graph) ? Port::Kind::complex : Port::Kind::tensor;
    ports.push_back({datum.is_number() ? Port::Kind::number : of_tensor, name});
    network().outputs.push_back(value_of(network(), datum, datum.element_type()));
  }

  void add_outputs(const std::vector<Datum>& outputs) {
    for (size_t i = 0; i < outputs.size(); ++i) {
      const aten::Output& output = program_.outputs.at(i);
      if (output.kind == aten::Output::Kind::result) {
        add_result(program_.graph.outputs[i], outputs[i]);
        continue;
      }
      const auto key =
          output.kind == aten::Output::Kind::input_update ? &aten::Input::name : &aten::Input::weight;
      const size_t target = std::ranges::find(program_.inputs, output.target, key) - program_.inputs.begin();
      require<FormatError>(target < inputs_.size() && inputs_[target].tensor != nullptr && outputs[i].value,
                           "the program updates ", output.target, ", which is not one of its tensors");
      inputs_[target].tensor->write(outputs[i].value);
    }
  }

  void add_updates() {
    std::set<const Tensor*> seen;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const Datum& input = inputs_[i];
      if (input.tensor == nullptr || !seen.insert(input.tensor).second) continue;
      conversion.memory.observe(*input.tensor, network());
      if (input.tensor->read() == input.value || count_of(input.value.shape()) == 0) continue;
      if (const aten::Weight* weight = weight_of(program_.inputs[i])) {
        refuse_unless(!weight->overlaps, "the model writes to ", program_.inputs[i].weight,
                      ", which shares part of its memory with another buffer");
        stateful.insert(weight->bytes.data.get());
      }
      network().updates.push_back({input.value, input.tensor->read()});
    }
  }

  // What a caller must do to input `i` afterwards, if the model changes its sizes or strides.
  std::optional<Axes> rearrangement(size_t i) {
    const Tensor& tensor = *inputs_[i].tensor;
    if (tensor.rearranged_by == nullptr) return {};
    const aten::Input& input = program_.inputs[i];
    std::optional<Axes> axes = tensor.rearranged_axes();
    if (axes == all_axes(inputs_[i].value.rank())) return {};
    if (!axes || !input.weight.empty()) {
      conversion.memory.refuse_outright(str(tensor.rearranged_by->target, " changes the sizes or strides of ",
                                            input.weight.empty() ? "input " + input.name : input.weight));
    }
    return axes;
  }

  void describe_need(size_t i, const LayoutNeed& need, nlohmann::json& entry) {
    const aten::Meta& meta = meta_of(program_.graph.inputs[i]);
    const auto fixed = [&](const aten::Meta::Size& size) {
      if (size && size->is_constant()) return size->value();
      conversion.memory.refuse_outright(str("the result of ", need.reader,
                                            " depends on the strides of input ", program_.inputs[i].name,
                                            ", whose example is part of a larger tensor"));
    };
    entry["reader"] = need.reader;
    if (need.offset) entry["offset"] = fixed(meta.offset);
    if (!need.joined.empty()) entry["joined"] = need.joined;
    if (need.copied) entry["copied"] = true;
    if (!need.order && !need.strides) return;
    if (const std::optional<Axes> order = memory_order(meta)) {
      entry["order"] = *order;
      entry["dense"] = need.strides;
    } else {
      for (const aten::Meta::Size& stride : meta.strides) entry["strides"].push_back(fixed(stride));
    }
  }

  std::string describe_layouts() {
    if (conversion.memory.is_rewritten) return program_.input_layouts == "{}" ? "" : program_.input_layouts;
    nlohmann::json entries = nlohmann::json::object();
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (inputs_[i].tensor == nullptr) continue;
      const std::string& name = program_.inputs[i].name;
      if (const std::optional<Axes> axes = rearrangement(i)) entries[name]["becomes"] = *axes;
      const auto need = conversion.memory.needs.find(static_cast<int>(i));
      if (need != conversion.memory.needs.end()) describe_need(i, need->second, entries[name]);
    }
    return entries.empty() ? "" : entries.dump();
  }

  const Program& program_;
  Scope scope_;
  std::vector<Datum> inputs_;
  std::vector<std::pair<Expr, aten::Meta::Size>> derived_;
  std::map<const void*, Datum> states_;
};

std::string describe(const std::vector<UnsupportedNode>& nodes) {
  // One line for all the nodes that a line of the model gives.
  std::vector<std::string> lines;
  std::map<std::string, std::pair<std::string, int>> groups;
  for (const UnsupportedNode& node : nodes) {
    std::string line = str(node.origin.target, ": ", node.reason);
    if (!node.origin.source.empty()) line += "\n      at " + node.origin.source;
    if (groups.try_emplace(line, node.origin.node, 0).first->second.second++ == 0) lines.push_back(line);
  }
  std::string text = "the model cannot be compiled whole:";
  for (const std::string& line : lines) {
    const auto& [first, count] = groups[line];
    text += "\n  " + line;
    if (!first.empty())
      text += str("\n      node ", first, count > 1 ? str(" and ", count - 1, " more") : "");
  }
  return text;
}

}  // namespace

Converted convert(const Program& program, const ConvertOptions& options) {
  require(!options.precision || is_half(*options.precision), "the precision must be float16 or bfloat16");
  // Which weights are state shows only once the graph has been walked, and then it is walked again.
  for (WeightSet stateful;;) {
    Attempt attempt(program, options, stateful);
    if (!attempt.conversion.refused.empty()) refuse(describe(attempt.conversion.refused));
    for (size_t i = 0; i < program.inputs.size(); ++i) {
      const std::string& key = program.inputs[i].weight;
      if (key.empty() || program.weights.contains(key)) continue;
      require<FormatError>(!program.graph.values.at(program.graph.inputs[i].text).unsupported.empty(),
                           "the program lacks its weight ", key);
    }
    if (attempt.stateful == stateful) return std::move(attempt.result);
    stateful = attempt.stateful;
  }
}

std::string input_layouts(const Program& program) {
  const Attempt attempt(program, {}, {});
  const std::string& reason = attempt.conversion.memory.only_whole;
  refuse_unless(reason.empty(), reason);
  return attempt.result.signature.input_layouts;
}

std::vector<UnsupportedNode> unsupported_nodes(const Program& program) {
  return Attempt(program, {}, {}).conversion.refused;
}

}  // namespace kilnrt
