// flex_attention. Its two functions are traced for one score, and are converted for all scores at once.
#include <algorithm>
#include <set>

#include "kilnrt/convert/composite.h"
#include "kilnrt/convert/graphs.h"
#include "kilnrt/convert/layout.h"
#include "kilnrt/network/grouped.h"
#include "kilnrt/network/rewrite.h"

namespace kilnrt {
namespace {

// Given tensors that broadcast in the place of scalars, these give the result for each. So does a lookup.
// They are spelled as plain_name gives them, without a last underscore.
constexpr std::string_view elementwise =
    "add sub rsub mul div true_divide floor_divide remainder fmod pow neg abs sign reciprocal square sqrt "
    "rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tanh sigmoid erf relu gelu silu softplus floor ceil "
    "round trunc minimum maximum min.other max.other clamp clamp_min clamp_max where masked_fill eq ne lt "
    "le gt ge __and_ __or_ __xor_ __lshift_ __rshift_ bitwise_and bitwise_or bitwise_xor bitwise_not "
    "logical_and logical_or logical_xor logical_not to _to_copy type_as clone detach alias zeros_like "
    "ones_like full_like new_zeros new_ones new_full _assert_tensor_metadata index";

bool uses_any(const aten::Argument& argument, const std::set<std::string>& names) {
  return (argument.kind == aten::Argument::Kind::name && names.contains(argument.text)) ||
         std::ranges::any_of(argument.items,
                             [&](const aten::Argument& item) { return uses_any(item, names); });
}

Value for_all_scores(const Call& c, const aten::Graph& graph, const Values& operands, const Data& captured) {
  forget_shapes(c, graph, operands.size());
  std::set<std::string> varying;
  for (size_t i = 0; i < operands.size(); ++i) varying.insert(graph.inputs[i].text);
  for (const aten::Node& node : graph.nodes) {
    if (std::ranges::none_of(node.arguments,
                             [&](const auto& named) { return uses_any(named.second, varying); }))
      continue;
    refuse_unless(is_among(node, elementwise), node.target,
                  " is not supported in its score or mask function");
    for (const aten::Argument& result : node.results) {
      const auto meta = graph.values.find(result.text);
      if (meta == graph.values.end()) continue;
      refuse_unless(meta->second.sizes.empty(), "in its score or mask function, ", node.target,
                    " must give one number: write table[i, j] for table[i][j]");
      varying.insert(result.text);
    }
  }
  return run_graph(c, graph, operands, captured, values_among(captured)).at(0);
}

// What the score function adds to the score, if that is all it does, as with ALiBi or relative positions.
Value bias_in(Value changed, Value score) {
  const auto* step = changed.as<op::Map>();
  if (!step || (step->fn != Fn::add && step->fn != Fn::sub)) return {};
  const Values& in = changed->inputs;
  const Value other = in[0] == score ? in[1] : in[1] == score && step->fn == Fn::add ? in[0] : Value();
  if (!other || depends_on(other, score)) return {};
  const Value bias = other.as<op::Broadcast>() ? other->inputs[0] : other;
  return step->fn == Fn::add ? bias : -bias;
}

// Like eager, it goes by the mask's function, and not by the lists of blocks that were made from that.
Datum flex_attention(const Call& c) {
  const Value q = c.tensor_at(0);
  const Data& block_mask = c.at(4).items;
  refuse_unless(q.rank() == 4 && !block_mask.empty(), "its operands are not those of flex_attention");
  c.at(6);  // the options of PyTorch's kernel
  const auto for_batch = [&](Value x) { return broadcast(x, with_size(x.shape(), 0, q.size(0))); };
  const Value k = for_batch(c.tensor_at(1)), v = for_batch(c.tensor_at(2));
  const Shape shape = with_size(q.shape(), 3, k.size(2));

  const Value product = matmul_by_heads(widen(q), transpose(widen(k), 2, 3));
  const Value plain = product * value_of(c.network(), c.at(5), product.dtype());
  const Values places = all_positions(c.network(), shape);
  const Value mask =
      cast(for_all_scores(c, graph_in(block_mask.back()), places, c.at(8).items), DType::boolean);
  Values operands = places;
  operands.insert(operands.begin(), plain);
  const Value changed = cast(for_all_scores(c, graph_in(c.at(3)), operands, c.at(7).items), plain.dtype());

  const Value scores = broadcast(select(mask, changed, -HUGE_VAL), shape);
  const Value greatest = reduce(Fn::max, scores, {3}), is_hidden = eq(greatest, -HUGE_VAL);
  const Value shift = select(is_hidden, 0, greatest), logarithm = log(sum(exp(scores - shift), {3})) + shift;
  const Value bias = bias_in(changed, plain), shown = literal_of(mask) == Scalar(1) ? Value() : mask;
  Value result;
  if (const std::optional<Scalar> scale = c.at(5).constant(); scale && (bias || changed == plain)) {
    result = attention({scale->as_double(), false}, q, k, v,
                       bias && shown ? select(shown, bias, -HUGE_VAL)
                       : bias        ? bias
                                     : shown);
  } else {
    const Value is_blind = reduce(Fn::min, eq(scores, -HUGE_VAL), {3});
    result = matmul_by_heads(cast(select(is_blind, 0, softmax(scores, 3)), v.dtype()), v);
  }
  // The statistics are to base 2.
  const auto statistic = [&](Value x, size_t index) {
    return c.recorded_result(index) == nullptr
               ? Value()
               : cast(squeeze(x, 3) * std::numbers::log2e, c.result_dtype(index));
  };
  return Values{result, statistic(logarithm, 1), statistic(greatest, 2)};
}

}  // namespace

Rows flex_attention_converters() { return {{"higher_order::flex_attention", flex_attention}}; }

}  // namespace kilnrt
