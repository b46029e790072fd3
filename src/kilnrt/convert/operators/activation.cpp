// Activation functions.
#include "kilnrt/convert/composite.h"
#include "kilnrt/convert/device.h"

namespace kilnrt {
namespace {

Value number(const Call& c, Call::Name name, Value like, double fallback) {
  return c.operand(name, like.dtype(), fallback);
}

Value silu(Value x) { return x / (1 + exp(-x)); }
Value mish(Value x) { return x * tanh(log1p(exp(x))); }
// Eager's GPU kernels multiply where its CPU kernels divide.
Value sixth_of(const Call& c, Value x) { return is_on_gpu(c) ? x * double{1.0F / 6} : x / 6; }
Value hard_sigmoid(const Call& c, Value x) { return sixth_of(c, clamp(x + 3, 0, 6)); }
Value hard_swish(const Call& c, Value x) { return sixth_of(c, x * clamp(x + 3, 0, 6)); }

Value either_gelu(const Call& c, Value x) {
  if (c.text("approximate", "none") == "none") return gelu(x);
  const double slope = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return 0.5 * x * (1 + tanh(slope * (x + 0.044715 * (x * x * x))));
}

Value leaky(Value x, const Operand& slope) { return select(gt(x, 0), x, x * slope); }
Value leaky_relu(const Call& c, Value x) { return leaky(x, number(c, "negative_slope", x, 0.01)); }

Value prelu(const Call& c, Value x) {
  const Value weight = widen(c.tensor("weight"));
  return leaky(x, x.rank() < 2 ? reshape(weight, {}) : per_channel(flatten(weight), x.rank()));
}

Value broadcast_prelu(const Call& c, Value x) { return leaky(x, widen(c.tensor("weight"))); }

Value random_leaky_relu(const Call& c, Value x) {
  const double lower = c.real("lower", 1.0 / 8), upper = c.real("upper", 1.0 / 3);
  if (!c.flag("training")) return leaky(x, (lower + upper) / 2);
  return leaky(x, lower + uniform(c, x.shape(), x.dtype()) * (upper - lower));
}

Value exponential_unit(Value x, double alpha, double scale, double input_scale) {
  return select(gt(x, 0), x * scale, map(Fn::expm1, x * input_scale) * (alpha * scale));
}

Value elu(const Call& c, Value x) {
  return exponential_unit(x, c.real("alpha", 1), c.real("scale", 1), c.real("input_scale", 1));
}

Value celu(const Call& c, Value x) {
  return exponential_unit(x, c.real("alpha", 1), 1, 1 / c.real("alpha", 1));
}
Value selu(Value x) { return exponential_unit(x, 1.6732632423543772, 1.0507009873554805, 1); }

Value softplus(const Call& c, Value x) {
  const Value beta = number(c, "beta", x, 1);
  return select(gt(x * beta, number(c, "threshold", x, 20)), x, log1p(exp(x * beta)) / beta);
}

Value soft_shrink(const Call& c, Value x) {
  const Value limit = number(c, "lambd", x, 0.5);
  return select(gt(x, limit), x - limit, select(lt(x, -limit), x + limit, x * 0));
}

Datum hard_shrink(const Call& c) {
  const Value x = c.self();
  return select(le(abs(x), number(c, "lambd", x, 0.5)), 0, x);
}

Datum hard_tanh(const Call& c) {
  const Value x = c.self();
  return clamp(x, number(c, "min_val", x, -1), number(c, "max_val", x, 1));
}

Datum threshold(const Call& c) {
  const Value x = c.self();
  return select(le(widen(x), c.operand("threshold", widened(x.dtype()))), c.operand("value", x.dtype()), x);
}

Value glu(const Call& c, Value x) {
  const int axis = c.axis("dim", x.rank(), -1);
  const Expr half = floordiv(x.size(axis), 2);
  return slice(x, axis, 0, half) * sigmoid(slice(x, axis, half, half));
}

// The second result is scratch space for the backward pass.
Datum log_sigmoid_forward(const Call& c) {
  return Values{cast(log_sigmoid(widen(c.self())), c.self().dtype()), Value()};
}

}  // namespace

Rows activation_converters() {
  return {
      {"relu", [](const Call& c) { return maximum(c.self(), 0); }},
      {"relu6", [](const Call& c) { return clamp(c.self(), 0, 6); }},
      {"hardtanh", hard_tanh},
      {"threshold", threshold},
      {"hardshrink", hard_shrink},
      {"softshrink", widening(soft_shrink)},
      {"sigmoid special_expit", widening(sigmoid)},
      {"log_sigmoid", widening(log_sigmoid)},
      {"log_sigmoid_forward", log_sigmoid_forward},
      {"hardsigmoid", widening(hard_sigmoid)},
      {"hardswish", widening(hard_swish)},
      {"silu", widening(silu)},
      {"mish", widening(mish)},
      {"gelu", widening(either_gelu)},
      {"glu", widening(glu)},
      {"leaky_relu", widening(leaky_relu)},
      {"prelu", widening(prelu)},
      {"_prelu_kernel", widening(broadcast_prelu)},
      {"rrelu", widening(random_leaky_relu)},
      {"elu", widening(elu)},
      {"celu", widening(celu)},
      {"selu", widening(selu)},
      {"softplus", widening(softplus)},
  };
}

}  // namespace kilnrt
