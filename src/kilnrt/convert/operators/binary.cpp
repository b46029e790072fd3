// Elementwise arithmetic, comparison, logic and selection.
#include "kilnrt/convert/common.h"
#include "kilnrt/convert/device.h"

namespace kilnrt {
namespace {

using Function = Value (*)(Value, Value);

DType common_type(const Call& c) { return result_type(c, std::vector{c.at(0), c.at(1)}); }

Value operand(const Call& c, size_t position, DType dtype) {
  return value_of(c.network(), c.at(position), dtype);
}

// Whether eager reads an operand of `fn` at float32, where the result has the half type `dtype`.
bool stays_wide(const Call& c, size_t position, Fn fn, DType dtype) {
  const Datum& x = c.at(position);
  if (!is_half(dtype) || (!x.is_number() && (x.value.dtype() == dtype || count_of(x.value.shape()) != 1)))
    return false;
  // Under `precision`, eager's own type is float32.
  if (const aten::Meta* result = c.recorded_result(); result != nullptr && result->dtype == DType::f32)
    return true;
  // The CPU's kernels do so for a second factor or a divisor, and a GPU's for whatever is on the host.
  if (position == 1 && (fn == Fn::mul || fn == Fn::div)) return true;
  return is_on_gpu(c) && (x.is_number() || !is_on_gpu(c.recorded(position)));
}

Value wide(const Call& c, size_t position, Fn fn, DType dtype) {
  return widen(operand(c, position, stays_wide(c, position, fn, dtype) ? DType::f32 : dtype));
}

Value arithmetic(const Call& c, Fn fn, DType dtype) {
  if (dtype == DType::boolean) fn = fn == Fn::add ? Fn::bit_or : Fn::bit_and;
  if (!stays_wide(c, 0, fn, dtype) && !stays_wide(c, 1, fn, dtype))
    return map(fn, operand(c, 0, dtype), operand(c, 1, dtype));
  return cast(map(fn, wide(c, 0, fn, dtype), wide(c, 1, fn, dtype)), dtype);
}

// The operand at position `scaled` is multiplied by alpha, and added to or taken from the other.
Converter sum(Fn fn, size_t scaled = 1) {
  return [=](const Call& c) {
    const DType dtype = common_type(c);
    if (!c.has("alpha") && scaled == 1) return arithmetic(c, fn, dtype);
    const Value a = wide(c, 1 - scaled, fn, dtype), b = wide(c, scaled, fn, dtype);
    if (dtype == DType::boolean) return a | (b & c.operand("alpha", dtype, 1));
    if (!c.has("alpha")) return cast(map(fn, a, b), dtype);
    const bool rounds = !is_on_gpu(c) && c.result_dtype() == dtype;
    return cast(map(fn, a, b * widen(c.operand("alpha", rounds ? dtype : widened(dtype)))), dtype);
  };
}

// Of both operands in their common type.
Converter promoted(Function function) {
  return [function](const Call& c) {
    return function(operand(c, 0, common_type(c)), operand(c, 1, common_type(c)));
  };
}

template <Fn fn>
Value apply(Value a, Value b) {
  return map(fn, a, b);
}

Converter logical(Fn fn) {
  return
      [fn](const Call& c) { return map(fn, operand(c, 0, DType::boolean), operand(c, 1, DType::boolean)); };
}

// Whether C's remainder has the other sign than Python's.
Value crosses_zero(Value rest, Value b) { return ne(rest, 0) & ne(lt(rest, 0), lt(b, 0)); }

Value remainder(Value a, Value b) {
  const Value rest = map(Fn::rem, a, b);
  return select(crosses_zero(rest, b), rest + b, rest);
}

// Python's way, which stays true to the remainder where a / b would round up to a whole number.
Value floor_divide(Value a, Value b) {
  const Value rest = map(Fn::rem, a, b);
  const Value correction = cast(crosses_zero(rest, b), a.dtype());
  if (!is_float(a.dtype())) return a / b - correction;
  const Value near = (a - rest) / b - correction, down = map(Fn::floor, near);
  const Value whole = select(eq(near, 0), a / b * 0, select(gt(near - down, 0.5), down + 1, down));
  return select(eq(b, 0), a / b, whole);
}

Datum floored_quotient(const Call& c) {
  const DType dtype = common_type(c);
  return cast(floor_divide(wide(c, 0, Fn::div, dtype), wide(c, 1, Fn::div, dtype)), dtype);
}

// Eager rounds the quotient of two half tensors before it truncates, but not that by a number.
Datum truncated_quotient(const Call& c) {
  const DType dtype = common_type(c);
  if (!is_float(dtype)) return arithmetic(c, Fn::div, dtype);
  const Value divisor = wide(c, 1, Fn::div, dtype), quotient = wide(c, 0, Fn::div, dtype) / divisor;
  const bool by_number = count_of(divisor.shape()) == 1 && !is_on_gpu(c.recorded(1));
  return cast(map(Fn::trunc, by_number ? quotient : cast(quotient, dtype)), dtype);
}

// A GPU multiplies by the reciprocal of a divisor that is on the host. That last bit decides the level of
// a row's largest number when it is quantised, since it then lies on a tie.
Datum true_quotient(const Call& c) {
  const DType dtype = floating_type(c, common_type(c));
  const Datum& divisor = c.at(1);
  if (!is_on_gpu(c) || (!divisor.is_number() && (c.recorded(1) == nullptr || is_on_gpu(c.recorded(1)))))
    return arithmetic(c, Fn::div, dtype);
  const Value x = widen(operand(c, 0, dtype));
  const std::optional<Scalar> number = divisor.constant();
  return cast(number ? x * (1 / number->as_double()) : x * (1 / operand(c, 1, x.dtype())), dtype);
}

Datum divide(const Call& c) {
  const std::string mode = c.text("rounding_mode");
  if (mode.empty()) return true_quotient(c);
  return mode == "floor" ? floored_quotient(c) : truncated_quotient(c);
}

// Eager has its own formula for each of these exponents, and they differ from pow at zero and infinity.
Value common_power(Value x, double exponent) {
  if (exponent == 1) return x;
  if (exponent == 2) return x * x;
  if (exponent == 3) return x * x * x;
  if (!is_float(x.dtype())) return {};
  if (exponent == 0.5) return map(Fn::sqrt, x);
  if (exponent == -0.5) return map(Fn::rsqrt, x);
  if (exponent == -1) return 1 / x;
  return exponent == -2 ? 1 / (x * x) : Value();
}

Datum power(const Call& c) {
  const DType dtype = common_type(c);
  if (dtype == DType::boolean) return operand(c, 0, dtype) | ~operand(c, 1, dtype);
  const std::optional<Scalar> exponent = c.at(1).constant();
  // The CPU has no formula for the roots of a float16.
  if (exponent && (dtype != DType::f16 || is_on_gpu(c) || std::abs(exponent->as_double()) != 0.5)) {
    if (const Value result = common_power(widen(operand(c, 0, dtype)), exponent->as_double()))
      return cast(result, dtype);
  }
  return map(Fn::pow, operand(c, 0, dtype), operand(c, 1, dtype));
}

Datum square(const Call& c) {
  const Value x = cast(c.self(), c.self().dtype() == DType::boolean ? DType::i64 : c.self().dtype());
  return x * x;
}

Datum arctangent(const Call& c) {
  const DType dtype = floating_type(c, common_type(c));
  return map(Fn::atan2, operand(c, 0, dtype), operand(c, 1, dtype));
}

// The other operand, where one is NaN.
template <Fn fn>
Value without_nan(Value a, Value b) {
  return select(is_nan(a), b, select(is_nan(b), a, map(fn, a, b)));
}

Datum clamp(const Call& c) {
  const DType dtype = result_type(c, {"self", "min", "max"});
  Value x = cast(c.self(), dtype);
  const auto bound = [&](Call::Name name) {
    // A bound beyond an integer type's range must not wrap around into it.
    const std::optional<Scalar> number = c[name].constant();
    if (!number || is_float(dtype)) return c.operand(name, dtype);
    refuse_unless(dtype != DType::u8 || number->as_int() >= 0,
                  "a negative bound wraps around in uint8 in some versions of PyTorch, and not in others");
    const int64_t low = Scalar::lowest(dtype).as_int(), high = Scalar::highest(dtype).as_int();
    return full(c.network(), std::min(std::max(number->as_int(), low), high), dtype);
  };
  if (c.has("min")) x = maximum(x, bound("min"));
  if (c.has("max")) x = minimum(x, bound("max"));
  return x;
}

Datum where(const Call& c) {
  const DType dtype = result_type(c, std::vector{c.at(1), c.at(2)});
  return select(operand(c, 0, DType::boolean), operand(c, 1, dtype), operand(c, 2, dtype));
}

Datum masked_fill(const Call& c) {
  return select(c.operand("mask", DType::boolean), c.operand("value", c.self().dtype()), c.self());
}

}  // namespace

Rows binary_converters() {
  return {
      {"add", sum(Fn::add)},
      {"sub subtract", sum(Fn::sub)},
      {"rsub", sum(Fn::sub, 0)},
      {"mul multiply", [](const Call& c) { return arithmetic(c, Fn::mul, common_type(c)); }},
      {"div divide true_divide", divide},
      {"prims::div", [](const Call& c) { return arithmetic(c, Fn::div, common_type(c)); }},
      {"floor_divide", floored_quotient},
      {"remainder", promoted(remainder)},
      {"fmod", promoted(apply<Fn::rem>)},
      {"pow", power},
      {"square", square},
      {"atan2 arctan2", arctangent},
      {"maximum max.other", promoted(apply<Fn::max>)},
      {"minimum min.other", promoted(apply<Fn::min>)},
      {"fmax", promoted(without_nan<Fn::max>)},
      {"fmin", promoted(without_nan<Fn::min>)},
      {"clamp clip clamp_min clamp_max", clamp},
      {"eq", promoted(apply<Fn::eq>)},
      {"ne not_equal", promoted(apply<Fn::ne>)},
      {"lt less", promoted(apply<Fn::lt>)},
      {"le less_equal", promoted(apply<Fn::le>)},
      {"gt greater", promoted([](Value a, Value b) { return gt(a, b); })},
      {"ge greater_equal", promoted([](Value a, Value b) { return ge(a, b); })},
      {"bitwise_and __and__", promoted(apply<Fn::bit_and>)},
      {"bitwise_or __or__", promoted(apply<Fn::bit_or>)},
      {"bitwise_xor __xor__", promoted(apply<Fn::bit_xor>)},
      {"bitwise_left_shift __lshift__", promoted(apply<Fn::shl>)},
      {"bitwise_right_shift __rshift__", promoted(apply<Fn::shr>)},
      {"logical_and", logical(Fn::bit_and)},
      {"logical_or", logical(Fn::bit_or)},
      {"logical_xor", logical(Fn::bit_xor)},
      {"where", where},
      {"masked_fill", masked_fill},
  };
}

}  // namespace kilnrt
