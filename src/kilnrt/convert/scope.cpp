#include "kilnrt/convert/scope.h"

#include <algorithm>

#include "kilnrt/base/hooks.h"
#include "kilnrt/convert/complex.h"
#include "kilnrt/convert/foreach.h"
#include "kilnrt/convert/precision.h"

namespace kilnrt {
namespace {

using aten::Argument;
using Names = std::unordered_map<std::string, Datum>;

Datum look_up(const Argument& argument, const aten::Graph& graph, const Names& names) {
  if (argument.kind == Argument::Kind::list) {
    Datum list = Values();
    for (const Argument& item : argument.items) list.items.push_back(look_up(item, graph, names));
    return list;
  }
  if (argument.kind != Argument::Kind::name) return datum_of(argument);

  const auto found = names.find(argument.text);
  if (found == names.end() || found->second.kind == Datum::Kind::none) {
    const auto meta = graph.values.find(argument.text);
    require<FormatError>(found != names.end(), "the graph uses ", argument.text, " without defining it");
    const bool explained = meta != graph.values.end() && !meta->second.unsupported.empty();
    if (explained) refuse(meta->second.unsupported, " is not supported");
    refuse("it needs ", argument.text, ", an auxiliary result that KilnRT does not compute");
  }
  Datum datum = found->second;
  if (datum.tensor != nullptr) datum.value = datum.tensor->read();
  return datum;
}

const std::vector<Argument>& flat_results(const aten::Node& node) {
  const bool is_list = node.results.size() == 1 && node.results[0].kind == Argument::Kind::list;
  return is_list ? node.results[0].items : node.results;
}

std::vector<Argument> leaves_of(const std::vector<Argument>& arguments) {
  std::vector<Argument> leaves;
  for (const Argument& argument : arguments) {
    if (argument.kind != Argument::Kind::list) leaves.push_back(argument);
    for (const Argument& leaf : leaves_of(argument.items)) leaves.push_back(leaf);
  }
  return leaves;
}

bool has_uint64(const aten::Node& node, const aten::Graph& graph) {
  const auto holds = [&](const auto& self, const Argument& argument) -> bool {
    const auto meta =
        argument.kind == Argument::Kind::name ? graph.values.find(argument.text) : graph.values.end();
    return (meta != graph.values.end() && meta->second.dtype == DType::u64) ||
           std::ranges::any_of(argument.items, [&](const Argument& item) { return self(self, item); });
  };
  return std::ranges::any_of(node.results, [&](const Argument& x) { return holds(holds, x); }) ||
         std::ranges::any_of(node.arguments, [&](const auto& named) { return holds(holds, named.second); });
}

// Tracing asserts things of numbers that only eager has, such as where a slice starts in memory.
// Arithmetic on these has no result either, and the assertions fall away.
bool computes_with_unknown(const aten::Node& node, const Names& names) {
  const bool on_numbers = node.target.starts_with("_operator.") ||
                          node.target.starts_with("aten._assert_scalar.") ||
                          node.target.starts_with("aten.sym_constrain_range");
  return on_numbers && std::ranges::any_of(node.arguments, [&](const auto& named) {
           const auto found = names.find(named.second.text);
           return named.second.kind == Argument::Kind::name && found != names.end() &&
                  found->second.kind == Datum::Kind::none;
         });
}

size_t complexity(const Expr& e) {
  size_t total = 0;
  for (const Expr::Term& term : e.terms()) {
    ++total;
    if (term.factor.is_symbol()) continue;
    for (const Expr& operand : term.factor.operands()) total += complexity(operand);
  }
  return total;
}

}  // namespace

Datum datum_of(const Argument& argument) {
  Datum datum;
  switch (argument.kind) {
    case Argument::Kind::boolean:
      return Datum::boolean(argument.number.as_int());
    case Argument::Kind::integer:
      return Expr(argument.number.as_int());
    case Argument::Kind::real:
      return Datum::real(argument.number.as_double());
    case Argument::Kind::unsupported:
      refuse(argument.text, " is not supported");
    case Argument::Kind::string:
      datum.kind = Datum::Kind::string;
      break;
    case Argument::Kind::dtype:
      datum.kind = Datum::Kind::dtype;
      break;
    case Argument::Kind::graph:
      datum.kind = Datum::Kind::graph;
      break;
    default:
      break;
  }
  datum.text = argument.text;
  datum.dtype = argument.dtype;
  datum.graph = argument.graph.get();
  return datum;
}

Scope::Scope(const Scope& parent, Network& network)
    : autocast(parent.autocast),
      stays_float32(parent.stays_float32),
      conversion_(parent.conversion_),
      network_(network),
      sizes_(parent.sizes_) {}

Datum Scope::own(Value value, Layout layout) {
  Datum datum = value;
  datum.tensor = memory().own(value, std::move(layout));
  return datum;
}

std::optional<Expr> Scope::known(const aten::Meta::Size& recorded) const {
  if (!recorded || recorded->is_constant()) return recorded;
  for (const Expr& symbol : symbols_of(*recorded)) {
    if (!sizes_.contains(symbol)) return {};
  }
  return substitute(*recorded, sizes_);
}

Expr Scope::settle(const Expr& ours, const aten::Meta::Size& recorded) {
  if (recorded && recorded->is_symbol()) sizes_.try_emplace(*recorded, ours);
  const std::optional<Expr> theirs = known(recorded);
  if (!theirs || *theirs == ours) return ours;
  if (ours - *theirs == 0) return *theirs;  // equal in value, though not in form
  refuse_unless(!(ours - *theirs).is_constant(), "KilnRT computes a size of ", ours, " where PyTorch has ",
                *theirs);
  network_.guard(equal(ours, *theirs),
                 str("the model was exported for inputs where ", ours, " is ", *theirs));
  return complexity(*theirs) <= complexity(ours) ? *theirs : ours;
}

Datum Scope::stand_in(const aten::Meta& meta, const std::optional<Layout>& layout) {
  const auto size_for = [this](const aten::Meta::Size& recorded, Range range) {
    if (const auto size = known(recorded)) return *size;
    return settle(size_from(input(network_, "", {DType::i64, {}}), recorded ? recorded->range() : range),
                  recorded);
  };
  if (!meta.unsupported.empty()) return {};
  if (meta.kind == aten::Meta::Kind::integer) return size_for(meta.value, {});
  if (meta.kind == aten::Meta::Kind::boolean) return Datum::boolean(size_for({}, {0, 1}));
  if (meta.kind == aten::Meta::Kind::real) return Datum::real(input(network_, "", {DType::f64, {}}));
  Shape shape;
  for (const aten::Meta::Size& size : meta.sizes) shape.push_back(size_for(size, {.min = 0}));
  return own(input(network_, "", {meta.dtype, shape}), layout.value_or(Layout{&meta}));
}

// Makes a wrong converter an error, where it would have been a wrong answer.
Datum Scope::conform(Datum datum, const aten::Meta* meta) {
  if (meta == nullptr) return datum;
  if (meta->kind != aten::Meta::Kind::tensor) {
    refuse_unless(datum.is_number(), "KilnRT computes a tensor where PyTorch has a number");
    if (meta->kind == aten::Meta::Kind::integer) return settle(datum.integer, meta->value);
    return datum;
  }
  refuse_unless(datum.kind == Datum::Kind::tensor, "KilnRT computes a number where PyTorch has a tensor");
  const Value x = datum.value;
  refuse_unless(meta->unsupported.empty(), meta->unsupported, " is not supported");
  refuse_unless(x.dtype() == meta->dtype && x.rank() == meta->sizes.size(), "KilnRT computes ", x.type(),
                " where PyTorch has ", meta->dtype, " of rank ", meta->sizes.size());
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) shape.push_back(settle(x.size(axis), meta->sizes[axis]));
  datum.value = restate(x, shape);
  return datum;
}

void Scope::observe(const Datum& datum) {
  if (datum.tensor != nullptr) memory().observe(*datum.tensor, network_);
  for (const Datum& item : datum.items) observe(item);
}

Datum Scope::apply(const Row& row, const Call& call) const {
  if (call.node().target.starts_with("higher_order.") || call.node().target == "kilnrt.foreign" ||
      has_complex(call.node(), call.graph()))
    return row.convert(call);
  if (autocast) return convert_autocast(row, call);
  if (conversion_.options.precision && !stays_float32 && !call.node().stays_float32)
    return convert_narrowed(row, call, *conversion_.options.precision);
  return row.convert(call);
}

// Gives a result its place in memory.
Datum Scope::result(const Match& match, const std::shared_ptr<const Call>& call, size_t index, Datum datum,
                    Tensor* subject) {
  const aten::Meta* meta = call->recorded_result(index);
  if (datum.kind == Datum::Kind::none) return datum;
  if (datum.kind != Datum::Kind::tensor) return conform(datum, meta);
  // A region hands on the very tensors that its graph gave.
  if (datum.tensor != nullptr && call->node().target.starts_with("higher_order.")) return datum;

  if (Memory::gives_view(match, *call)) {
    datum = conform(datum, meta);
    datum.tensor = memory().view(match, call, index, datum.value, subject);
    return datum;
  }

  Datum target = match.in_place ? call->at(0) : (*call)["out"];
  refuse_unless(target.tensor != nullptr || !match.in_place, "its first argument must be a tensor");
  datum =
      conform(target.tensor != nullptr ? cast(datum.value, target.value.dtype()) : datum.value, meta).value;
  if (target.tensor != nullptr && (match.in_place || datum.value.shape() == target.value.shape())) {
    memory().write(match, *call, *target.tensor, datum.value);
    return target;
  }
  // An `out` of another shape is resized, and written from its start in the memory that it had.
  if (target.tensor != nullptr) {
    target.tensor->lose(
        str(call->node().target, " resizes its `out`, which is an input, a buffer or has views"));
  }
  datum.tensor = memory().fresh(*call, index, datum.value);
  return datum;
}

bool Scope::is_mistraced(const Argument& argument, const aten::Graph& graph) const {
  if (argument.kind != Argument::Kind::name) {
    return std::ranges::any_of(argument.items,
                               [&](const Argument& item) { return is_mistraced(item, graph); });
  }
  const auto meta = graph.values.find(argument.text);
  return meta != graph.values.end() && trusted(&meta->second) == nullptr;
}

void Scope::convert(const aten::Node& node, const Match& match, const aten::Graph& graph, Names& names) {
  // This is all that tracing keeps of the assignment, and PyTorch's rewriting drops that too.
  if (plain_name(node) == "_has_compatible_shallow_copy_type") {
    memory().refuse_outright("an assignment to a tensor's `data` is not in the exported graph");
  }
  refuse_unless(match.row != nullptr, "there is no converter for it",
                match.row == nullptr && has_complex(node, graph) ? " on complex tensors" : "");
  if (computes_with_unknown(node, names)) {
    for (const Argument& result : node.results) names[result.text] = {};
    return;
  }
  // The converters of other operators may take any integer to fit an int64.
  constexpr std::string_view moving =
      "to _to_copy type_as clone copy cat stack index index_select gather embedding flip roll repeat where "
      "eq "
      "ne sym_size sym_numel _assert_tensor_metadata zeros zeros_like new_zeros empty empty_like new_empty";
  const bool only_moves = match.row->is_view != nullptr || is_among(node, moving) ||
                          node.target.starts_with("higher_order.") || node.target.starts_with("kilnrt.");
  refuse_unless(only_moves || !has_uint64(node, graph),
                "uint64 tensors are only moved, compared for equality and cast");
  std::vector<Datum> arguments;
  arguments.reserve(node.arguments.size());
  for (const auto& [name, argument] : node.arguments) arguments.push_back(look_up(argument, graph, names));
  // These take only a tensor's sizes or type, or hand it on.
  constexpr std::string_view blind =
      "sym_size sym_numel sym_stride sym_storage_offset _assert_tensor_metadata zeros_like ones_like "
      "empty_like full_like new_zeros new_ones new_empty new_full wrap_with_set_grad_enabled "
      "wrap_with_autocast";
  if (!is_among(node, blind)) {
    for (const Datum& argument : arguments) observe(argument);
  }
  Tensor* subject = arguments.empty() ? nullptr : arguments[0].tensor;
  if (match.row->sees_storage) {
    if (subject == nullptr) refuse("its first argument must be a tensor");
    arguments[0].tensor = memory().storage_of(*subject, Call(network_, node, arguments, graph, this));
    arguments[0].value = arguments[0].tensor->read();
  }

  const auto call = std::make_shared<const Call>(network_, node, std::move(arguments), graph, this);
  if (std::ranges::any_of(node.arguments,
                          [&](const auto& named) { return is_mistraced(named.second, graph); })) {
    for (size_t i = 0; i < flat_results(node).size(); ++i) distrust(call->recorded_result(i));
  }
  const Datum converted = apply(*match.row, *call);
  call->ignore({"out"});
  if (match.in_place) call->at(0);
  if (const auto name = call->unread()) refuse("argument '", *name, "' is not supported");

  const std::vector<Argument>& results = flat_results(node);
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].kind == Argument::Kind::name)
      names[results[i].text] = result(match, call, i, item_of(converted, i), subject);
  }
}

// Goes on past a node that is refused. PyTorch may run it, so what it does to memory still counts.
void Scope::skip(const aten::Node& node, const Match& match, const aten::Graph& graph, Names& names) {
  std::vector<const Layout*> operands;
  for (const auto& [name, argument] : node.arguments) {
    for (const Argument& leaf : leaves_of({argument})) {
      const auto found = leaf.kind == Argument::Kind::name ? names.find(leaf.text) : names.end();
      Tensor* tensor = found == names.end() ? nullptr : found->second.tensor;
      if (tensor == nullptr) continue;
      if (match.in_place && operands.empty()) tensor->note_write();
      operands.push_back(&tensor->layout());
    }
  }
  for (const Argument& result : leaves_of(node.results)) {
    const auto meta = graph.values.find(result.text);
    names[result.text] = meta == graph.values.end()
                             ? Datum()
                             : stand_in(meta->second, memory().layout_of(node, operands, &meta->second));
  }
}

void Scope::visit(const aten::Node& node, const aten::Graph& graph, Names& names) {
  const Match match = has_complex(node, graph) ? find_complex_converter(node) : find_converter(node.target);
  std::string reason;
  try {
    return convert(node, match, graph, names);
  } catch (const FormatError&) {
    throw;
  } catch (const Interrupted&) {
    throw;
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::logic_error& error) {
    reason = str("its converter does not expect these arguments (", error.what(), ")");
  } catch (const std::exception& error) {
    reason = error.what();
  }
  conversion_.refused.push_back({*network_.origin, reason, conversion_.position, match.row != nullptr});
  skip(node, match, graph, names);
}

std::vector<Datum> Scope::run(const aten::Graph& graph, std::vector<Datum> inputs, bool outermost) {
  refuse_unless(inputs.size() == graph.inputs.size(), "a graph takes ", graph.inputs.size(), " inputs, not ",
                inputs.size());
  Names names;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (graph.inputs[i].kind == Argument::Kind::name) names[graph.inputs[i].text] = std::move(inputs[i]);
  }

  const std::shared_ptr<const Origin> outer = network_.origin;
  for (const aten::Node& node : graph.nodes) {
    check_interrupt();
    if (outermost) conversion_.position = static_cast<int>(&node - graph.nodes.data());
    network_.origin = std::make_shared<Origin>(Origin{node.name, node.target, node.source});
    if (auto calls = calls_of_foreach(node)) {
      for (const aten::Node& call : conversion_.expanded.emplace_back(std::move(*calls)))
        visit(call, graph, names);
    } else {
      visit(node, graph, names);
    }
  }
  network_.origin = outer;
  if (outermost) conversion_.position = -1;

  std::vector<Datum> outputs;
  outputs.reserve(graph.outputs.size());
  for (const Argument& output : graph.outputs) outputs.push_back(look_up(output, graph, names));
  if (outermost) std::ranges::for_each(outputs, [this](const Datum& output) { observe(output); });
  return outputs;
}

}  // namespace kilnrt
