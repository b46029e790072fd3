#include "kilnrt/convert/complex.h"

#include <algorithm>
#include <utility>

#include "kilnrt/convert/scope.h"

namespace kilnrt {
namespace {

using aten::Argument;

// The arguments that hold the values an operator works on, rather than indices, masks or settings.
bool is_operand(std::string_view name) {
  constexpr auto names = std::to_array<std::string_view>({"self", "other", "input", "weight", "tensors",
                                                          "src", "source", "values", "value", "fill_value",
                                                          "s", "a", "mat2", "vec", "vec2", "tensor"});
  return std::ranges::count(names, name) != 0;
}

bool holds_complex(const Argument& argument, const aten::Graph& graph) {
  return is_complex(argument, graph) || std::ranges::any_of(argument.items, [&](const Argument& item) {
           return holds_complex(item, graph);
         });
}

// Gives `parts` what tracing would have recorded of one part of the argument.
void record_part(const Argument& argument, const Call& c, aten::Graph& parts) {
  for (const Argument& item : argument.items) record_part(item, c, parts);
  const auto found = c.graph().values.find(argument.text);
  if (argument.kind != Argument::Kind::name || found == c.graph().values.end()) return;
  aten::Meta& meta = parts.values[argument.text] = found->second;
  if (std::exchange(meta.is_complex, false)) {
    meta.sizes.pop_back();
    meta.strides.pop_back();
  }
  if (c.scope().trusted(&found->second) == nullptr) std::ranges::fill(meta.sizes, std::nullopt);
}

Datum part_of(Datum datum, const Argument& argument, const aten::Graph& graph,
              const std::function<bool(bool)>& takes_imaginary) {
  const bool complex = is_complex(argument, graph);
  if (datum.kind == Datum::Kind::list && !complex) {
    for (size_t i = 0; i < datum.items.size(); ++i)
      datum.items[i] = part_of(datum.items[i], argument.items.at(i), graph, takes_imaginary);
    return datum;
  }
  if (datum.kind == Datum::Kind::none) return datum;
  const bool imaginary = takes_imaginary(complex);
  if (datum.kind == Datum::Kind::list) return datum.items.at(imaginary ? 1 : 0);
  if (datum.kind != Datum::Kind::tensor) return imaginary ? Datum(Expr(0)) : datum;
  const Complex z = complex ? parts_of(datum.value) : Complex{datum.value, full_like(datum.value, 0)};
  datum.value = imaginary ? z.im : z.re;
  return datum;
}

}  // namespace

Value hypotenuse(Value a, Value b) {
  const Value large = maximum(abs(a), abs(b)), small = minimum(abs(a), abs(b));
  const Value length = select(eq(large, 0), 0, large * sqrt(1 + square(small / large)));
  return select(is_infinite(a) | is_infinite(b), HUGE_VAL, length);
}

Complex parts_of(Value pairs) {
  const int last = pairs.rank() - 1;
  // Seeing through pairs_of keeps the parts of a chain of operators apart.
  const auto* joined = pairs.as<op::Concat>();
  if (joined != nullptr && joined->axis == last && pairs->inputs.size() == 2 &&
      pairs->inputs[0].size(last) == 1)
    return {squeeze(pairs->inputs[0], last), squeeze(pairs->inputs[1], last)};
  return {pick(pairs, last, 0), pick(pairs, last, 1)};
}

Value pairs_of(const Complex& z) {
  const Value im = z.im ? z.im : full_like(z.re, 0);
  const Shape shape = broadcast_shapes(z.re.shape(), im.shape());
  return concat({unsqueeze(broadcast(z.re, shape), -1), unsqueeze(broadcast(im, shape), -1)}, -1);
}

bool is_complex(const Argument& argument, const aten::Graph& graph) {
  if (argument.kind != Argument::Kind::name) return argument.is_complex;
  const auto found = graph.values.find(argument.text);
  return found != graph.values.end() && found->second.is_complex;
}

bool has_complex(const aten::Node& node, const aten::Graph& graph) {
  return std::ranges::any_of(node.results, [&](const Argument& x) { return holds_complex(x, graph); }) ||
         std::ranges::any_of(node.arguments, [&](const auto& x) { return holds_complex(x.second, graph); });
}

Match find_complex_converter(const aten::Node& node) {
  Match real = find_converter(node.target);
  // These hand the pairs on to their graphs.
  if (is_among(node,
               "cond while_loop scan map_impl invoke_subgraph wrap_with_autocast wrap_with_set_grad_enabled"))
    return real;
  if (node.target == "kilnrt.foreign") return real;  // which refuses by its operator's name
  if (!node.target.starts_with("aten.")) return {};
  std::string_view name = plain_name(node);
  if (real.copies) name.remove_suffix(std::string_view("_copy").size());
  const std::string overload = node.target.substr(node.target.rfind('.'));
  return {find_converter(str("complex.", name, overload)).row, real.in_place, real.copies};
}

Complex complex_at(const Call& c, size_t position, DType dtype) {
  const Datum& datum = c.at(position);
  const auto value = [&](const Datum& part) { return value_of(c.network(), part, dtype); };
  if (!is_complex(c.node().arguments.at(position).second, c.graph())) return {value(datum)};
  if (datum.kind == Datum::Kind::list) return {value(datum.items.at(0)), value(datum.items.at(1))};
  return parts_of(datum.value).each(value);
}

Datum convert_part(const Call& c, const std::function<bool(bool)>& takes_imaginary) {
  aten::Graph parts;
  std::vector<Datum> arguments;
  for (const auto& [name, argument] : c.node().arguments) {
    const Datum& datum = c.at(arguments.size());
    refuse_unless(is_operand(name) || name == "out" || datum.kind == Datum::Kind::dtype ||
                      !holds_complex(argument, c.graph()),
                  "argument '", name, "' must be real");
    arguments.push_back(is_operand(name) ? part_of(datum, argument, c.graph(), takes_imaginary) : datum);
    record_part(argument, c, parts);
  }
  for (const Argument& result : c.node().results) record_part(result, c, parts);

  const Match real = find_converter(c.node().target);
  refuse_unless(real.row != nullptr, "there is no converter for it");
  const Call call(c.network(), c.node(), std::move(arguments), parts, &c.scope());
  Datum result = real.row->convert(call);
  call.ignore({"self", "out"});
  if (const auto name = call.unread()) refuse("argument '", *name, "' is not supported");
  return result;
}

}  // namespace kilnrt
