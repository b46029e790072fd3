// Matrix products, convolution and attention.
#include <cmath>

#include "kilnrt/convert/composite.h"
#include "kilnrt/convert/device.h"

namespace kilnrt {
namespace {

// Autocast leaves no casts in the graph, so the operands take the type of the result.
Value factor(const Call& c, size_t position) {
  return value_of(c.network(), c.at(position), c.result_dtype());
}

Value optional_factor(const Call& c, Call::Name name) {
  return c.has(name) ? c.operand(name, c.result_dtype()) : Value();
}

bool is_number(const Datum& datum, double number) {
  const std::optional<Scalar> value = datum.constant();
  return value && value->as_double() == number;
}

// x as the bias of a product with this many columns, if it is the same for every row.
Value as_bias(Value x, const Expr& columns) {
  const Expr count = count_of(x.shape());
  if (x.rank() > 0 && (count != x.size(-1) || (count != columns && count != 1))) return {};
  return broadcast(flatten(x), {columns});
}

// beta * self + alpha * (a @ b), rounded once. With a beta of 0, even a NaN in self is ignored.
Datum add_product(const Call& c) {
  const Value addend = factor(c, 0), a = factor(c, 1), b = factor(c, 2);
  const auto is_one = [&](Call::Name name) { return !c.has(name) || is_number(c[name], 1); };
  const bool unit_alpha = is_one("alpha"), unit_beta = is_one("beta");
  if (unit_alpha && is_number(c["beta"], 0)) return matmul(a, b);
  if (const Value bias = unit_alpha && unit_beta ? as_bias(addend, b.size(-1)) : Value())
    return matmul(a, b, bias);
  // The product alone may lie beyond a half type's range, or cancel against the addend.
  return scaled_sum(c, addend, matrix_product(widen(a), widen(b)), true);
}

Value convolution(const Call& c, int rank, bool transposed) {
  const Value weight = factor(c, 1);
  const bool batched = c.self().rank() == weight.rank();
  Value x = batched ? factor(c, 0) : unsqueeze(factor(c, 0), 0);
  const std::string mode = c.text("padding");
  const Shape stride = per_axis(c, "stride", rank, {1}), dilation = per_axis(c, "dilation", rank, {1});
  const Shape padding = mode.empty() ? per_axis(c, "padding", rank, {0}) : Shape(rank, 0);
  const Shape extra = per_axis(c, "output_padding", rank, {0});

  op::Convolution attributes{.groups = c.integer("groups", 1), .transposed = transposed};
  // A window is constant, so padding that varies is added to the input, or cut from a transposed one's
  // result.
  Shape sizes, margins = {0, 0};
  for (int i = 0; i < rank; ++i) {
    const Expr size = x.size(2 + i), reach = dilation[i] * (weight.size(2 + i) - 1);
    const Expr before = mode == "same" ? floordiv(reach, 2) : padding[i];
    const Expr both = mode == "same" ? reach : 2 * before;
    refuse_unless(stride[i].is_constant() && dilation[i].is_constant(),
                  "the stride and dilation must be fixed");
    margins.push_back(before.is_constant() ? 0 : before);
    attributes.windows.push_back({weight.size(2 + i), stride[i], before - margins.back(), dilation[i]});
    sizes.push_back(transposed ? (size - 1) * stride[i] - both + reach + extra[i] + 1
                               : floordiv(size + both - reach - 1, stride[i]) + 1);
    if (x.size(0) != 0) c.network().guard(less(0, sizes[i]), "the input is too small for the convolution");
  }
  sizes = c.settled(sizes);
  Shape uncut = sizes;
  if (!transposed) x = pad(x, margins, margins, 0);
  for (int i = 0; transposed && i < rank; ++i) uncut[i] = sizes[i] + margins[2 + i];
  Value result = convolve(attributes, x, weight, optional_factor(c, "bias"), uncut);
  for (int i = 0; transposed && i < rank; ++i) result = slice(result, 2 + i, margins[2 + i], sizes[i]);
  return batched ? result : squeeze(result, 0);
}

Converter convolution_op(std::optional<bool> transposed) {
  return [transposed](const Call& c) {
    c.ignore({"benchmark", "deterministic", "cudnn_enabled", "allow_tf32"});
    return convolution(c, c.tensor("weight").rank() - 2, transposed ? *transposed : c.flag("transposed"));
  };
}

// [batch..., heads, rows, columns] as rank 4.
Value by_head(Value x, const Shape& batch) {
  const Shape last = sub_shape(Shape{1} + x.shape(), -3);
  return reshape(broadcast(x, batch + last), Shape{count_of(batch)} + last);
}

Value repeat_heads(Value x, const Expr& heads) {
  if (x.size(1) == heads) return x;
  const Shape last = sub_shape(x.shape(), 2);
  const Shape groups = {x.size(0), x.size(1), floordiv(heads, x.size(1))};
  return reshape(broadcast(unsqueeze(x, 2), groups + last), Shape{x.size(0), heads} + last);
}

Datum dot_product_attention(const Call& c) {
  c.ignore({"enable_gqa", "compute_log_sumexp", "return_debug_mask"});
  refuse_unless(c.real("dropout_p", 0) == 0, "dropout is in training mode; call model.eval() first");
  Value q = factor(c, 0), k = factor(c, 1), v = factor(c, 2);
  const int rank = std::max({q.rank(), k.rank(), v.rank()});
  Shape batch;
  for (const Value x : {q, k, v}) batch = broadcast_shapes(batch, sub_shape(x.shape(), 0, -3));
  q = by_head(q, batch);
  k = by_head(k, batch);
  v = by_head(v, batch);
  if (q.size(1) == 1) q = repeat_heads(q, k.size(1) == 1 ? v.size(1) : k.size(1));
  if (k.size(1) != v.size(1)) {
    k = repeat_heads(k, q.size(1));
    v = repeat_heads(v, q.size(1));
  }

  Value mask = c.optional_tensor(c.has("attn_bias") ? "attn_bias" : "attn_mask");
  if (mask && batch.size() > 1) mask = by_head(mask, batch);

  op::Attention attributes{.scale = 1, .causal = c.flag("is_causal")};
  const Datum depth = q.size(3);
  const Datum& given = c["scale"];
  if (const auto scale = given.constant()) {
    attributes.scale = scale->as_double();
  } else if (!c.has("scale") && depth.constant()) {
    attributes.scale = 1 / std::sqrt(static_cast<double>(std::max<int64_t>(q.size(3).value(), 1)));
  } else {
    const Value number = value_of(c.network(), c.has("scale") ? given : depth, widened(q.dtype()));
    // The scaled queries may not fit a half type.
    q = widen(q) * (c.has("scale") ? number : map(Fn::rsqrt, number));
  }
  const Value result =
      cast(attention(attributes, q, cast(k, q.dtype()), cast(v, q.dtype()), mask), v.dtype());
  return reshape(result, sub_shape(batch + sub_shape(result.shape(), 1), -rank));
}

}  // namespace

Value matrix_product(Value a, Value b) {
  if (b.rank() == 1) return squeeze(matrix_product(a, unsqueeze(b, 1)), -1);
  if (a.rank() == 1) return squeeze(matrix_product(unsqueeze(a, 0), b), -2);
  return b.rank() == 2 ? linear(a, transpose(b, 0, 1)) : matmul(a, b);
}

Value scaled_sum(const Call& c, Value addend, Value product, bool by_blas) {
  const DType dtype = c.result_dtype();
  const auto times = [&](Call::Name name, Value x, bool zero_drops) {
    if (!c.has(name) || is_number(c[name], 1)) return x;
    const Value number = wide_operand(c, name, dtype), scaled = map(combiner(Fn::mul, dtype), x, number);
    if (!zero_drops || (c[name].constant() && !is_number(c[name], 0))) return scaled;
    return select(eq(number, 0), 0, scaled);
  };
  // BLAS does not read the factors if alpha is 0. The CPU has none for half types.
  const Value scaled = times("alpha", product, by_blas && (is_on_gpu(c) || !is_half(dtype)));
  if (is_number(c["beta"], 0)) return cast(scaled, dtype);
  return cast(map(combiner(Fn::add, dtype), scaled, times("beta", widen(addend), true)), dtype);
}

Value linear(Value x, Value weight, Value bias) {
  if (weight.rank() == 1) return bias ? matrix_product(x, weight) + bias : matrix_product(x, weight);
  const Value fused = bias && bias.rank() <= x.rank() ? as_bias(bias, weight.size(0)) : Value();
  if (bias && !fused) return cast(linear(widen(x), widen(weight)) + widen(bias), x.dtype());
  const Shape rows = sub_shape(x.shape(), 0, -1);
  const Value product = matmul(reshape(x, {count_of(rows), x.size(-1)}), transpose(weight, 0, 1), fused);
  return reshape(product, rows + Shape{weight.size(0)});
}

Rows products_converters() {
  return {
      {"linear",
       [](const Call& c) { return linear(factor(c, 0), factor(c, 1), optional_factor(c, "bias")); }},
      {"matmul linalg_matmul mm bmm mv dot vdot",
       [](const Call& c) { return matrix_product(factor(c, 0), factor(c, 1)); }},
      {"addmm baddbmm", add_product},
      {"conv1d conv2d conv3d cudnn_convolution", convolution_op(false)},
      {"conv_transpose1d conv_transpose2d conv_transpose3d", convolution_op(true)},
      {"convolution _convolution", convolution_op({})},
      {"scaled_dot_product_attention _scaled_dot_product_flash_attention "
       "_scaled_dot_product_flash_attention_for_cpu "
       "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention",
       dot_product_attention},
  };
}

}  // namespace kilnrt
