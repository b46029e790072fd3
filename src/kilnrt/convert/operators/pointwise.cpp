// Elementwise operators that are made of several scalar functions.
#include <limits>

#include "kilnrt/convert/complex.h"
#include "kilnrt/convert/device.h"

namespace kilnrt {
namespace {

Converter add_product(Fn fn) {
  return [fn](const Call& c) {
    const DType dtype = c.result_dtype();
    const Value value = wide_operand(c, "value", dtype, 1), a = wide_operand(c, "tensor1", dtype),
                b = wide_operand(c, "tensor2", dtype);
    // The order decides what overflows.
    const Value term = is_on_gpu(c) ? value * map(fn, a, b) : map(fn, value * a, b);
    return cast(wide_operand(c, "self", dtype) + term, dtype);
  };
}

// From the nearer end, so that weights of 0 and 1 are exact.
Value lerp(const Call& c, Value start) {
  const Value end = wide_operand(c, "end", c.result_dtype()),
              weight = wide_operand(c, "weight", c.result_dtype());
  return select(lt(abs(weight), 0.5), start + weight * (end - start), end - (end - start) * (1 - weight));
}

Value log_add_exp2(Value a, Value b) {
  return maximum(a, b) + log1p(map(Fn::exp2, select(eq(a, b), 0, -abs(a - b)))) * std::numbers::log2e;
}

Value xlog1py(Value x, Value y) { return select(eq(x, 0) & ~is_nan(y), 0, x * log1p(y)); }
Value entropy(Value x) { return select(lt(x, 0), -HUGE_VAL, -xlogy(x, x)); }
Value fraction(Value x) { return x - map(Fn::trunc, x); }
Value radians(Value x) { return x * (std::numbers::pi / 180); }
Value degrees(Value x) { return x * (180 / std::numbers::pi); }
Value angle(Value x) { return select(is_nan(x), x, cast(lt(x, 0), x.dtype()) * std::numbers::pi); }

// A whole power of two may lie beyond the type where the result does not, so it is applied in thirds.
Value load_exponent(const Call& c, Value x) {
  const Value power = c.tensor("other");
  if (is_float(power.dtype())) return x * map(Fn::exp2, wide_operand(c, "other", c.result_dtype()));
  const int limit = x.dtype() == DType::f64 ? 2400 : 300;
  const Value whole = clamp(cast(power, x.dtype()), -limit, limit), third = map(Fn::trunc, whole / 3);
  return x * map(Fn::exp2, whole - 2 * third) * map(Fn::exp2, third) * map(Fn::exp2, third);
}

Value sinc(Value x) {
  const Value turn = x * std::numbers::pi;
  return select(eq(x, 0), 1, map(Fn::sin, turn) / turn);
}

Value logit(const Call& c, Value x) {
  if (const double margin = c.real("eps", -1); margin >= 0) {
    const Value low = scalar_like(x, margin);
    x = select(lt(x, low), low, minimum(x, 1 - low));
  }
  return log(x / (1 - x));
}

Datum sign_bit(const Call& c) {
  const Value x = widen(c.self());
  return lt(is_float(x.dtype()) ? copy_sign(scalar_like(x, 1), x) : x, 0);
}

Datum heaviside(const Call& c) {
  const Value x = c.self();
  return select(eq(x, 0), c.tensor("values"), cast(gt(x, 0), x.dtype()));
}

Datum nan_to_num(const Call& c) {
  const Value x = c.self();
  const double largest = facts_of(x.dtype()).largest;
  const double nan = c.real("nan", 0), high = c.real("posinf", largest), low = c.real("neginf", -largest);
  if (!is_float(x.dtype())) return x;
  return select(is_nan(x), nan, select(eq(x, HUGE_VAL), high, select(eq(x, -HUGE_VAL), low, x)));
}

Datum is_close(const Call& c) {
  const Value a = c.self(), b = c.tensor("other");
  const Value error = abs(to_floating(c, a) - to_floating(c, b));
  const Value relative = cast(widen(to_floating(c, b)) * c.real("rtol", 1e-5), error.dtype());
  const Value allowed = cast(abs(widen(relative)) + c.real("atol", 1e-8), error.dtype());
  const Value close = eq(a, b) | (lt(error, HUGE_VAL) & le(error, allowed));
  return c.flag("equal_nan") ? close | (ne(a, a) & ne(b, b)) : close;
}

Datum float_power(const Call& c) {
  return map(Fn::pow, c.operand("self", DType::f64), c.operand("exponent", DType::f64));
}

// Neighbouring floats have neighbouring bit patterns.
Datum next_after(const Call& c) {
  const DType dtype = c.result_dtype();
  refuse_unless(!is_half(dtype), "half types are not supported");
  const Value x = c.operand("self", dtype), target = c.operand("other", dtype);
  const Value bits = bitcast(x, dtype == DType::f64 ? DType::i64 : DType::i32);
  const Value stepped = bitcast(select(eq(lt(x, target), gt(x, 0)), bits + 1, bits - 1), dtype);
  const Value tiniest = copy_sign(bitcast(scalar_like(bits, 1), dtype), target);
  const Value moved = select(eq(x, target), target, select(eq(x, 0), tiniest, stepped));
  return select(is_nan(x) | is_nan(target), x + target, moved);
}

// As f64, every narrower float is normal; a subnormal f64 is scaled up first.
Datum split_exponent(const Call& c) {
  const Value x = cast(c.self(), DType::f64);
  const Value tiny = lt(abs(x), std::numeric_limits<double>::min());
  const Value bits = bitcast(select(tiny, x * 0x1p64, x), DType::i64);
  const Value exponent = (map(Fn::shr, bits, 52) & 0x7ff) - 1022 - cast(tiny, DType::i64) * 64;
  const Value mantissa = bitcast((bits & ~(int64_t{0x7ff} << 52)) | (int64_t{1022} << 52), DType::f64);
  const Value ordinary = ne(x, 0) & lt(abs(x), HUGE_VAL);
  return Values{cast(select(ordinary, mantissa, x), c.self().dtype()),
                cast(select(ordinary, exponent, 0), DType::i32)};
}

// Rounds to the nearest level of an affine integer code, with one scale or with one for each channel.
Value fake_quantize(const Call& c, Value x) {
  const auto parameter = [&](Call::Name name) {
    const Value given = c.operand(name, x.dtype());
    return c.has("axis") ? along_axis(given, c.axis("axis", x.rank()), x.rank()) : reshape(given, {});
  };
  const Value scale = parameter("scale"), zero = parameter("zero_point");
  refuse_unless(!is_float(c["zero_point"].element_type()), "the zero point must be an integer");
  const Value level = map(Fn::round, x * (1 / scale)) + zero;
  return (clamp(select(is_nan(level), -HUGE_VAL, level), c.integer("quant_min"), c.integer("quant_max")) -
          zero) *
         scale;
}

// Euclid's algorithm takes fewer than 12 steps for each byte.
Value common_divisor(Value a, Value b) {
  for (int step = 0; step < 12 * size_of(a.dtype()); ++step) {
    const Value rest = map(Fn::rem, a, b);
    a = select(eq(b, 0), a, b);
    b = rest;
  }
  return abs(a);
}

Value common_multiple(Value a, Value b) { return abs(a / common_divisor(a, b) * b); }

Converter of_integers(Value (*body)(Value, Value)) {
  return [body](const Call& c) {
    return body(c.operand("self", c.result_dtype()), c.operand("other", c.result_dtype()));
  };
}

}  // namespace

Rows pointwise_converters() {
  return {
      {"addcmul", add_product(Fn::mul)},
      {"addcdiv", add_product(Fn::div)},
      {"lerp", widening(lerp)},
      {"hypot", widening(hypotenuse)},
      {"copysign", widening(copy_sign)},
      {"logaddexp", widening(log_add_exp)},
      {"logaddexp2", widening(log_add_exp2)},
      {"xlogy special_xlogy", widening(xlogy)},
      {"special_xlog1py", widening(xlog1py)},
      {"special_entr", widening(entropy)},
      {"ldexp", widening(load_exponent)},
      {"frac", widening(fraction)},
      {"deg2rad", widening(radians)},
      {"rad2deg", widening(degrees)},
      {"angle", widening(angle)},
      {"sinc special_sinc", widening(sinc)},
      {"logit special_logit", widening(logit)},
      {"signbit", sign_bit},
      {"heaviside", heaviside},
      {"nan_to_num", nan_to_num},
      {"isclose", is_close},
      {"isreal", [](const Call& c) { return full(c.network(), 1, DType::boolean, c.self().shape()); }},
      {"float_power", float_power},
      {"nextafter", next_after},
      {"frexp", split_exponent},
      {"fake_quantize_per_tensor_affine fake_quantize_per_channel_affine", widening(fake_quantize)},
      {"gcd", of_integers(common_divisor)},
      {"lcm", of_integers(common_multiple)},
  };
}

}  // namespace kilnrt
