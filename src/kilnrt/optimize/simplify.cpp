#include <algorithm>

#include "kilnrt/network/quantized.h"
#include "kilnrt/network/rewrite.h"
#include "kilnrt/optimize/passes.h"

namespace kilnrt::passes {
namespace {

bool is_number(Value x, double number) {
  const auto literal = literal_of(x);
  return literal && literal->as_double() == number;
}

// Only those that hold for NaN and signed zeros too.
Value without_identity(Fn fn, const Values& in) {
  if ((fn == Fn::mul || fn == Fn::div) && is_number(in[1], 1)) return in[0];
  if (fn == Fn::mul && is_number(in[0], 1)) return in[1];
  if (fn == Fn::add && is_integer(in[0].dtype()) && is_number(in[1], 0)) return in[0];
  if (fn == Fn::select && literal_of(in[0])) return is_number(in[0], 0) ? in[2] : in[1];
  if (fn == Fn::pow && is_number(in[1], 2)) return in[0] * in[0];
  return {};
}

Value simplify_map(Fn fn, Values in, const Type& type) {
  if (const Value same = without_identity(fn, in); same && same.type() == type) return same;
  if (fn == Fn::cast && is_map(in[0], Fn::cast)) {
    const Value original = in[0]->inputs[0];
    if (original.type() == type && in[0].dtype() == arithmetic_type(type.dtype)) return original;
  }
  if (!std::ranges::all_of(in, [](Value x) { return x.as<op::Broadcast>() != nullptr; })) return {};
  for (Value& x : in) x = unbroadcast(x);
  const Value small = fn == Fn::cast      ? cast(in[0], type.dtype)
                      : fn == Fn::bitcast ? bitcast(in[0], type.dtype)
                                          : map(fn, in);
  return broadcast(small, type.shape);
}

// The slice that two make, if the second goes on along `axis` where the first ends.
Value rejoined(Value first, Value second, int axis) {
  const auto* a = first.as<op::Slice>();
  const auto* b = second.as<op::Slice>();
  if (!a || !b || first->inputs[0] != second->inputs[0]) return {};
  op::Slice next = *a;
  next.starts[axis] = a->starts[axis] + first.size(axis) * a->steps[axis];
  Shape shape = first.shape();
  shape[axis] = second.size(axis);
  if (*b != next || shape != second.shape()) return {};
  shape[axis] = shape[axis] + first.size(axis);
  const Value whole = first->inputs[0];
  const bool is_all =
      shape == whole.shape() && *a == op::Slice{Shape(shape.size(), 0), Shape(shape.size(), 1)};
  return is_all ? whole : first.network().add(*a, {whole}, {whole.dtype(), shape});
}

Value simplify_concat(int axis, const Values& in, const Type& type) {
  Values parts;
  for (const Value part : in) {
    const Value both = parts.empty() ? Value() : rejoined(parts.back(), part, axis);
    (both ? parts.back() : parts.emplace_back()) = both ? both : part;
  }
  const Value shorter = parts.size() < in.size() ? concat(parts, axis) : Value();
  return shorter && shorter.type() == type ? shorter : Value();
}

// [B, G, S, D], if x is that with each head repeated in place.
Value distinct_heads(Value x) {
  if (!x.as<op::Reshape>() || !x->inputs[0].as<op::Broadcast>() || x->inputs[0].rank() != 5) return {};
  const Value once = unbroadcast(x->inputs[0]);
  const bool repeats = once.shape() == Shape{x.size(0), x->inputs[0].size(1), 1, x.size(2), x.size(3)} &&
                       once.size(1) * x->inputs[0].size(2) == x.size(1);
  return repeats ? squeeze(once, 2) : Value();
}

// Float16 queries without the number that they were multiplied by, which goes into `scale`. A wider type's
// scores might overflow without it.
Value unscaled(Value x, double& scale) {
  if (x.as<op::Reshape>() || x.as<op::Permute>()) {
    const Value inner = unscaled(x->inputs[0], scale);
    return inner == x->inputs[0] ? x : x.network().add(x->op, {inner}, x.type());
  }
  const auto uncast = [](Value y) {
    return is_map(y, Fn::cast) && is_float(y->inputs[0].dtype()) ? y->inputs[0] : y;
  };
  const Value product = uncast(x);
  // A cast that is a node of its own is the model's, and keeps its rounding.
  if (x.dtype() != DType::f16 || !is_map(product, Fn::mul) || x->origin->node != product->origin->node)
    return x;
  const auto factor = literal_of(product->inputs[1]);
  const Value plain = product.dtype() == DType::f16 ? product->inputs[0] : uncast(product->inputs[0]);
  if (!factor || plain.type() != x.type() || !(factor->as_double() >= 0x1p-10 && factor->as_double() <= 1))
    return x;
  scale *= factor->as_double();
  return plain;
}

Value simplify_attention(op::Attention attributes, Values in) {
  const Value k = distinct_heads(in[1]);
  const Value v = distinct_heads(in[2]);
  if (k && v && k.size(1) == v.size(1)) std::tie(in[1], in[2]) = std::pair(k, v);
  in[0] = unscaled(in[0], attributes.scale);
  return attention(attributes, in[0], in[1], in[2], in.size() == 4 ? in[3] : Value());
}

// A batch of matrices times one shared matrix is one taller product.
Value simplify_matmul(const Values& in, const Shape& shape) {
  const Value a = in[0];
  const Value b = unbroadcast(in[1]);
  if (a.rank() == 2 || count_of(b.shape()) != in[1].size(-2) * in[1].size(-1)) return {};
  if (b.size(-2) != in[1].size(-2) || b.size(-1) != in[1].size(-1)) return {};
  const Expr rows = count_of(Shape(shape.begin(), shape.end() - 1));
  const Value bias = in.size() == 3 ? in[2] : Value();
  return reshape(matmul(reshape(a, {rows, a.size(-1)}), reshape(b, {b.size(-2), b.size(-1)}), bias), shape);
}

}  // namespace

std::unique_ptr<Network> simplify(const Network& network) {
  return rewrite(network, [](Network& /*into*/, const Layer& layer, const Values& in) {
    const Value old(&layer);
    if (const auto* map = old.as<op::Map>()) return simplify_map(map->fn, in, layer.type);
    if (const auto* attributes = old.as<op::Attention>()) return simplify_attention(*attributes, in);
    if (old.as<op::Matmul>() && !is_narrow_product(layer)) return simplify_matmul(in, old.shape());
    if (const auto* joined = old.as<op::Concat>()) return simplify_concat(joined->axis, in, layer.type);
    if (old.as<op::Broadcast>()) return broadcast(in[0], old.shape());
    if (old.as<op::Reshape>()) return reshape(in[0], old.shape());
    return Value();
  });
}

}  // namespace kilnrt::passes
