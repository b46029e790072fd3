// Floating functions that TensorRT lacks, or does not promise PyTorch's NaNs for.
#include <cmath>
#include <numbers>

#include "kilnrt/network/builder.h"
#include "kilnrt/onnx/restrict.h"

namespace kilnrt::onnx {
namespace {

constexpr double infinity = HUGE_VAL;

Value abs(Value x) { return map(Fn::abs, x); }
Value exp(Value x) { return map(Fn::exp, x); }
Value log(Value x) { return map(Fn::log, x); }
Value is_nan(Value x) { return ne(x, x); }

// The sum of coefficient(i) * x^i, for i below `terms`.
Value series(Value x, int terms, double (*coefficient)(int)) {
  Value sum = scalar_like(x, coefficient(terms - 1));
  for (int i = terms - 2; i >= 0; --i) sum = sum * x + coefficient(i);
  return sum;
}

// The whole powers of a base that float32 holds. Looking one up is exact, which Pow does not promise.
struct Powers {
  Powers(double base, int least, int most) : base(base), least(least), most(most) {
    std::vector<float> values;
    for (int i = least; i <= most; ++i) values.push_back(static_cast<float>(std::pow(base, i)));
    table = Bytes::copy_of(values.data(), values.size() * sizeof(float));
  }

  // The nearest exponent in the table, and the least for NaN.
  Value nearest(Value y) const {
    return select(gt(y, least), select(lt(y, most), map(Fn::round, y), most), least);
  }
  Value nearest_to_log(Value x) const { return nearest(log(x) * (1 / std::log(base))); }
  Value at(Value exponent) const {
    const Value all = constant(exponent.network(), table, {DType::f32, {most - least + 1}});
    return gather(all, {cast(exponent, DType::i64) - least});
  }
  // Whole for a whole power.
  Value logarithm(Value x) const {
    const Value whole = nearest_to_log(x);
    return whole + log(x / at(whole)) * (1 / std::log(base));
  }

  double base;
  int least, most;
  Bytes table;
};

const Powers& twos() {
  static const Powers powers(2, -149, 127);
  return powers;
}

const Powers& tens() {
  static const Powers powers(10, -37, 38);
  return powers;
}

Value exp2(Value x) {
  const Value whole = twos().nearest(x);
  return exp((x - whole) * std::numbers::ln2) * twos().at(whole);
}

Value expm1(Value x) {
  const Value near_zero = x * series(x, 9, [](int i) { return 1 / std::tgamma(i + 2); });
  return select(lt(abs(x), 0.5), near_zero, exp(x) - 1);
}

// Near 0 it is 2 atanh(x / (2 + x)).
Value log1p(Value x) {
  const Value factor = 1 / (1 + x * 0.5), ratio = x * factor * 0.5;
  const Value near_zero = x * factor * series(ratio * ratio, 8, [](int i) { return 1.0 / (2 * i + 1); });
  return select(lt(abs(x), 0.5), near_zero, log(1 + x));
}

// Where 1 - erf(x) would cancel, Laplace's continued fraction takes over.
Value erfc(Value x) {
  Value denominator = x;
  for (int i = 40; i >= 1; --i) denominator = x + (i / 2.0) / denominator;
  // The square of the high part is exact, and so escapes being magnified by exp.
  const Value high = map(Fn::floor, x * 64) * (1.0 / 64);
  const Value tail =
      exp(-(high * high)) * (exp((high - x) * (high + x)) * std::numbers::inv_sqrtpi / denominator);
  return select(gt(x, 11), 0, select(gt(x, 1.25), tail, 1 - map(Fn::erf, x)));
}

Value atan2(Value y, Value x) {
  const Value slope = select(eq(abs(y), abs(x)), cast(ne(x, 0), x.dtype()), abs(y) / abs(x));
  const Value acute = map(Fn::atan, slope);
  const Value angle = select(sign_bit(x), std::numbers::pi - acute, acute);
  return select(sign_bit(y), -angle, angle);
}

// The parser's Mod is a - trunc(a / b) * b, which rounds. This is long division of the significands.
Value fmod(Value a, Value b) {
  constexpr int spare_bits = 39, steps = 8;  // of an int64, and enough for the widest gap in exponents
  const Value divides = le(abs(b), abs(a)) & ne(b, 0) & lt(abs(a), infinity);
  const auto split = [&](Value operand) {
    const Value x = select(divides, abs(operand), 1);
    const Value near = twos().nearest_to_log(x);
    const Value exponent = select(lt(x, twos().at(near)), near - 1, near);
    return std::pair(exponent, cast(x / twos().at(exponent) * 0x1p23, DType::i64));
  };
  const auto [high, dividend] = split(a);
  const auto [low, divisor] = split(b);
  Value gap = high - low, rest = dividend;
  for (int i = 0; i < steps; ++i) {
    const Value shift = select(lt(gap, spare_bits), gap, spare_bits);
    rest = rest * cast(twos().at(shift), DType::i64);
    rest = rest - rest / divisor * divisor;
    gap = gap - shift;
  }
  const Value magnitude = cast(rest, a.dtype()) * 0x1p-23 * twos().at(low);
  return select(divides, select(lt(a, 0), -magnitude, magnitude),
                select(lt(abs(a), abs(b)), a, std::nan("")));
}

Value extreme(Fn fn, Value a, Value b) {
  const Value b_wins = fn == Fn::max ? lt(a, b) : lt(b, a);
  const std::optional<Scalar> bound = literal_of(b);
  return select(bound && !std::isnan(bound->as_double()) ? b_wins : b_wins | is_nan(b), b, a);
}

// A bitcast has no operator, but a test of its sign needs none.
Value sign_test(Fn fn, const Values& in) {
  const auto* inner = in[0].as<op::Map>();
  const bool tests_sign = fn == Fn::lt && inner && inner->fn == Fn::bitcast && literal_of(in[1]) == Scalar(0);
  return tests_sign && is_float(in[0]->inputs[0].dtype()) ? sign_bit(in[0]->inputs[0]) : Value();
}

// ReduceMax and ReduceMin may skip NaN. A sum cannot, and it leaves all other elements out.
Value reduce_with_nan(const op::Reduce& a, Value x) {
  const Value nans = reduce(Fn::add, select(is_nan(x), x, 0), a.axes);
  return select(is_nan(nans), nans, reduce(a.fn, x, a.axes));
}

}  // namespace

Value sign_bit(Value x) { return lt(x, 0) | lt(1 / x, 0); }

Value compose_float(Fn fn, const Values& in) {
  const Value x = in[0];
  switch (fn) {
    case Fn::exp2:
      return exp2(x);
    case Fn::expm1:
      return expm1(x);
    case Fn::log2:
      return twos().logarithm(x);
    case Fn::log10:
      return tens().logarithm(x);
    case Fn::log1p:
      return log1p(x);
    case Fn::rsqrt:
      return 1 / map(Fn::sqrt, x);
    case Fn::erfc:
      return erfc(x);
    case Fn::trunc:
      return select(lt(x, 0), map(Fn::ceil, x), map(Fn::floor, x));
    case Fn::rem:
      return fmod(x, in[1]);
    case Fn::atan2:
      return atan2(x, in[1]);
    case Fn::min:
    case Fn::max:
      return extreme(fn, x, in[1]);
    default:
      return {};
  }
}

Value restrict_functions(Network& /*into*/, const Layer& layer, const Values& in) {
  const Value old(&layer);
  if (const auto* a = old.as<op::Reduce>();
      a && is_float(old.dtype()) && (a->fn == Fn::min || a->fn == Fn::max)) {
    return reduce_with_nan(*a, in[0]);
  }
  const auto* a = old.as<op::Map>();
  if (a == nullptr || in.back().dtype() == DType::f64) return {};
  if (is_float(in.back().dtype())) return compose_float(a->fn, in);
  if (const Value sign = sign_test(a->fn, in)) return sign;
  return is_integer(in.back().dtype()) ? compose_integer(a->fn, in) : Value();
}

}  // namespace kilnrt::onnx
