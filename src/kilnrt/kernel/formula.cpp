#include "kilnrt/kernel/formula.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "kilnrt/network/builder.h"
#include "kilnrt/network/rewrite.h"

namespace kilnrt::kernel {
namespace {

using Term = op::Attention::Term;

constexpr size_t most_layers = 64;  // between the product and the softmax

bool is_elementwise(Value x) { return x.as<op::Map>() || x.as<op::Reshape>(); }

// A value that is minus infinity except where it is `shown`.
struct Masked {
  Value shown, value;
};

Masked as_masked(Value x, const Shape& shape) {
  const auto is_widened = [](Value y) {
    return is_map(y, Fn::cast) && y.dtype() == DType::f32 && is_half(y->inputs[0].dtype());
  };
  Value at = x;
  while (is_widened(at) || at.as<op::Reshape>()) at = at->inputs[0];
  for (const int side : {1, 2}) {
    if (!is_map(at, Fn::select) || literal_of(at->inputs[3 - side]) != Scalar(-HUGE_VAL)) continue;
    const Value condition = unbroadcast(reshape(at->inputs[0], shape));
    return {side == 1 ? condition : ~condition, at->inputs[side]};
  }
  return {{}, x};
}

class Parser {
 public:
  Parser(Value product, Shape shape) : product_(product), shape_(std::move(shape)) {
    numbers_[product->id] = add({Fn::cast, product.dtype(), {0}});
  }

  // What a term calls x by.
  std::optional<int> number_of(Value x) {
    if (const auto known = numbers_.find(x->id); known != numbers_.end()) return known->second;
    if (!depends_on(x, product_)) {
      operands.push_back(reshape(x, shape_));
      return numbers_[x->id] = -static_cast<int>(operands.size());
    }
    if (!is_elementwise(x) || ++layers_ > most_layers) return std::nullopt;
    std::vector<int> arguments;
    for (const Value input : x->inputs) {
      const std::optional<int> number = number_of(input);
      if (!number) return std::nullopt;
      arguments.push_back(*number);
    }
    const auto* map = x.as<op::Map>();
    return numbers_[x->id] = map ? add({map->fn, x.dtype(), arguments}) : arguments[0];
  }

  int add(Term term) {
    terms.push_back(std::move(term));
    return static_cast<int>(terms.size());
  }

  std::vector<Term> terms;
  Values operands;

 private:
  Value product_;
  Shape shape_;
  std::map<int, int> numbers_;
  size_t layers_ = 0;
};

Shape shape_of_scores(const Values& qkv) {
  return {qkv[0].size(0), qkv[0].size(1), qkv[0].size(2), qkv[1].size(2)};
}

Value add_attention(op::Attention attributes, const Values& qkv, Value shown, const Values& operands) {
  Values inputs(qkv.begin(), qkv.begin() + 3);
  Shape shape = shape_of_scores(qkv);
  if (shown) inputs.push_back(broadcast(shown, shape));
  for (const Value operand : operands) inputs.push_back(broadcast(operand, shape));
  attributes.formula_operands = operands.size();
  shape[3] = qkv[2].size(3);
  return qkv[0].network().add(std::move(attributes), inputs, {qkv[0].dtype(), shape});
}

}  // namespace

Value product_behind(Value x, const std::function<bool(Value)>& suits) {
  Values found = {x};
  for (size_t i = 0; i < std::min(found.size(), 2 * most_layers); ++i) {
    const Value at = found[i];
    if (at.as<op::Matmul>() && suits(at)) return at;
    for (const Value input : is_elementwise(at) ? at->inputs : Values()) {
      if (std::ranges::count(found, input) == 0) found.push_back(input);
    }
  }
  return {};
}

Value attention_with_formula(op::Attention attributes, const Values& qkv, Value product, Value changed) {
  const Shape shape = shape_of_scores(qkv);
  Masked masked = as_masked(changed, shape);
  if (masked.shown && depends_on(masked.shown, product)) masked = {{}, changed};
  Parser parser(product, shape);
  const std::optional<int> result = parser.number_of(masked.value);
  if (!result) return {};
  parser.add({Fn::cast, DType::f32, {*result}});
  attributes.formula = std::move(parser.terms);
  if (masked.shown) attributes.fill = -HUGE_VAL;
  return add_attention(attributes, qkv, masked.shown, parser.operands);
}

Value mask_as_formula(op::Attention attributes, const Values& inputs) {
  const Value mask = unbroadcast(inputs[3]);
  const auto [shown, bias] = as_masked(mask, mask.shape());
  attributes.formula = {{Fn::add, DType::f32, {0, -1}}};
  return add_attention(attributes, inputs, shown, {reshape(bias, mask.shape())});
}

Kernel code_of_formula(Value attention, Elements elements) {
  const op::Attention& a = *attention.as<op::Attention>();
  const Values& in = attention->inputs;
  Shape axes;
  for (const Expr& size : shape_of_scores(in)) axes.push_back(Expr::variable(size));
  std::vector<NodeId> values = {elements.code.load(none, DType::f32, axes[3], none)};
  for (const Term& term : a.formula) {
    std::vector<NodeId> args;
    for (const int number : term.arguments)
      args.push_back(number >= 0 ? values[number]
                                 : elements.at(in[in.size() - a.formula_operands + ~number], axes));
    values.push_back(elements.code.map(term.fn, args, term.dtype));
  }
  return elements.code.finish(axes, {}, {{none, 0, values.back()}});
}

}  // namespace kilnrt::kernel
