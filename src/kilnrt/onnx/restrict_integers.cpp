// Integer functions, from the arithmetic that TensorRT has: it has no bitwise operators, and leaves a
// division by 0 undefined. The operands are int32 or int64.
#include "kilnrt/network/builder.h"
#include "kilnrt/onnx/restrict.h"

namespace kilnrt::onnx {
namespace {

int width_of(Value x) { return 8 * size_of(x.dtype()); }

// 1, 2, 4 and so on. The last wraps around to the lowest number.
Value powers_of_two(Value like) {
  std::vector<char> table(static_cast<size_t>(width_of(like)) * size_of(like.dtype()));
  for (size_t i = 0; i < width_of(like); ++i) {
    const Scalar power(static_cast<int64_t>(uint64_t{1} << i));
    power.to(like.dtype()).write(like.dtype(), &table[i * size_of(like.dtype())]);
  }
  return constant(like.network(), Bytes::copy_of(table.data(), table.size()),
                  {like.dtype(), {width_of(like)}});
}

// For a divisor that is neither 0 nor -1.
Value remainder(Value a, const Operand& b) { return a - a / b * b; }

Value divide(Fn fn, Value a, Value b) {
  const std::optional<Scalar> number = literal_of(b);
  if (number && number->as_int() != 0 && number->as_int() != -1)
    return fn == Fn::div ? a / b : remainder(a, b);
  // The lowest number traps when divided by -1. For both divisors, a product gives the quotient.
  const Value traps = eq(b, 0) | eq(b, -1);
  const Value safe = select(traps, 1, b);
  return fn == Fn::div ? select(traps, a * b, a / safe) : remainder(a, safe);
}

Value bit_and(Value a, Value b) {
  const Scalar lowest = Scalar::lowest(a.dtype());
  if (const auto mask = literal_of(b); mask && mask->as_int() >= 0 && mask != Scalar::highest(a.dtype())) {
    if (const int64_t count = mask->as_int() + 1; (count & mask->as_int()) == 0) {
      const Value rest = remainder(a, count);
      return select(lt(rest, 0), rest + count, rest);
    }
  }
  // The bits below the sign lie along a new axis.
  const Value powers = slice(powers_of_two(a), 0, 0, width_of(a) - 1);
  const auto bits = [&](Value x) {
    const Value column = reshape(x, {count_of(x.shape()), 1});
    return remainder(select(lt(column, 0), column - lowest, column) / powers, 2);
  };
  // In two halves, since ONNX Runtime adds int64 up as float64.
  const Value both = bits(a) * bits(b) * powers;
  const auto sum = [&](int from, int count) { return reduce(Fn::add, slice(both, 1, from, count), {1}); };
  const int half = width_of(a) / 2;
  const Value low = reshape(sum(0, half) + sum(half, half - 1), a.shape());
  return select(lt(a, 0) & lt(b, 0), low + lowest, low);
}

Value shift(Fn fn, Value x, Value count) {
  // To the right, the last count leaves only the sign, as all beyond it do.
  const Value is_inside = ge(count, 0) & lt(count, width_of(x) - (fn == Fn::shr ? 1 : 0));
  const Value power = gather(powers_of_two(x), {select(is_inside, count, 0)});
  if (fn == Fn::shl) return select(is_inside, x * power, 0);
  const Value sign = cast(lt(x, 0), x.dtype());
  return select(is_inside, (x + sign) / power, 0) - sign;
}

// By squaring, once for each bit that the exponent may have.
Value power(Value base, Value exponent) {
  const std::optional<Scalar> number = literal_of(exponent);
  Value result = full(base.network(), 1, base.dtype(), base.shape()), square = base, rest = exponent;
  for (int bit = 0; bit < width_of(base) && !(number && number->as_int() >> bit == 0); ++bit) {
    result = select(ne(remainder(rest, 2), 0), result * square, result);
    square = square * square;
    rest = rest / 2;
  }
  return select(lt(exponent, 0) & ne(map(Fn::abs, base), 1), 0, result);
}

}  // namespace

Value compose_integer(Fn fn, const Values& in) {
  const Value a = in[0], b = in.back();
  switch (fn) {
    case Fn::div:
    case Fn::rem:
      return divide(fn, a, b);
    case Fn::pow:
      return power(a, b);
    case Fn::bit_not:
      return -1 - a;
    case Fn::bit_and:
      return bit_and(a, b);
    case Fn::bit_or:
      return a + (b - bit_and(a, b));
    case Fn::bit_xor:
      return (a - bit_and(a, b)) + (b - bit_and(a, b));
    case Fn::shl:
    case Fn::shr:
      return shift(fn, a, b);
    default:
      return {};
  }
}

}  // namespace kilnrt::onnx
