// Python's arithmetic on sizes and other numbers that are known only at run time, and assertions.
#include <bit>
#include <cmath>

#include "kilnrt/convert/common.h"
#include "kilnrt/convert/scope.h"

namespace kilnrt {
namespace {

struct Ratio {
  Expr over, under;  // `under` is not negative
};

bool is_real(const Datum& x) { return x.kind == Datum::Kind::real; }

Expr whole(const Datum& x) {
  refuse_unless(x.is_number() && !is_real(x), "an operand must be an integer");
  return x.integer;
}

Value real_value(const Call& c, const Datum& x) { return value_of(c.network(), x, DType::f64); }

// `x` as a fraction, if floating-point arithmetic on it has no rounding to imitate.
std::optional<Ratio> exact_ratio(const Datum& x) {
  if (!is_real(x)) return Ratio{whole(x), 1};
  if (x.value) {
    const bool binary = x.denominator && x.denominator->is_constant() &&
                        std::has_single_bit(static_cast<uint64_t>(x.denominator->value()));
    return binary ? std::optional(Ratio{x.integer, *x.denominator}) : std::nullopt;
  }
  constexpr int64_t largest = 1 << 20;
  for (int64_t under = 1; under <= largest; under *= 2) {
    const double over = x.number * static_cast<double>(under);
    if (over == std::floor(over) && std::abs(over) <= largest)
      return Ratio{static_cast<int64_t>(over), under};
  }
  return {};
}

// A quotient that was rounded once still has the floor of the fraction.
std::optional<Ratio> ratio_of(const Datum& x) {
  return x.denominator ? Ratio{x.integer, *x.denominator} : exact_ratio(x);
}

Datum real_of(Value value, const std::optional<Ratio>& ratio) {
  if (ratio && ratio->over.is_constant() && ratio->under.is_constant()) {
    return Datum::real(static_cast<double>(ratio->over.value()) / static_cast<double>(ratio->under.value()));
  }
  Datum result = Datum::real(value);
  if (ratio) {
    result.integer = ratio->over;
    result.denominator = ratio->under;
  }
  return result;
}

std::optional<Ratio> combine(Fn fn, const Ratio& a, const Ratio& b) {
  if (fn == Fn::add) return Ratio{a.over * b.under + b.over * a.under, a.under * b.under};
  if (fn == Fn::sub) return Ratio{a.over * b.under - b.over * a.under, a.under * b.under};
  if (fn == Fn::mul) return Ratio{a.over * b.over, a.under * b.under};
  if (fn == Fn::div && provably_at_most(0, b.over)) return Ratio{a.over * b.under, a.under * b.over};
  return {};
}

Datum real_arithmetic(const Call& c, Fn fn, const Datum& a, const Datum& b) {
  const std::optional<Ratio> left = exact_ratio(a), right = exact_ratio(b);
  return real_of(map(fn, real_value(c, a), real_value(c, b)),
                 left && right ? combine(fn, *left, *right) : std::nullopt);
}

using IntegerFunction = Expr (*)(const Expr&, const Expr&);

Converter arithmetic(Fn fn, IntegerFunction on_integers) {
  return [=](const Call& c) {
    Datum result = c.at(0);
    for (size_t i = 1; i < c.count(); ++i) {
      const Datum& next = c.at(i);
      const bool real = is_real(result) || is_real(next);
      result = real ? real_arithmetic(c, fn, result, next) : on_integers(whole(result), whole(next));
    }
    return result;
  };
}

Converter integers_only(IntegerFunction function) {
  return [=](const Call& c) { return function(whole(c.at(0)), whole(c.at(1))); };
}

Converter shift(bool left) {
  return [left](const Call& c) -> Datum {
    constexpr int64_t widest = 62;
    const Expr a = whole(c.at(0)), count = whole(c.at(1));
    c.network().guard(min(less(-1, count), less(count, widest + 1)), str("a shift must be by 0 to ", widest));
    const Expr factor = count.is_constant()
                            ? Expr(int64_t{1} << count.value())
                            : size_from(map(Fn::pow, 2, size_value(c.network(), count)), {.min = 1});
    return left ? a * factor : floordiv(a, factor);
  };
}

Datum power(const Call& c) {
  constexpr int64_t longest_product = 8;
  const Datum &base = c.at(0), &exponent = c.at(1);
  // A GPU's pow may miss the last place, which int() or a guard's == would magnify. Its root is exact.
  if (is_real(exponent) && !exponent.value && exponent.number == 0.5)
    return Datum::real(map(Fn::sqrt, real_value(c, base)));
  if (is_real(base) || is_real(exponent) || provably_less(whole(exponent), 0)) {
    return real_arithmetic(c, Fn::pow, base, exponent);
  }
  if (!exponent.integer.is_constant() || exponent.integer.value() > longest_product) {
    return size_from(
        map(Fn::pow, size_value(c.network(), whole(base)), size_value(c.network(), exponent.integer)));
  }
  return count_of(Shape(exponent.integer.value(), whole(base)));
}

Datum rounded(const Call& c, Fn fn, const Datum& x) {
  if (!is_real(x)) return whole(x);
  if (const std::optional<Ratio> ratio = ratio_of(x)) {
    const Expr down = floordiv(ratio->over, ratio->under), up = ceildiv(ratio->over, ratio->under);
    if (fn == Fn::floor) return down;
    if (fn == Fn::ceil) return up;
    if (fn == Fn::trunc) return choose(less(ratio->over, 0), up, down);
  }
  const aten::Meta* meta = c.recorded_result();
  return size_from(map(fn, real_value(c, x)),
                   meta != nullptr && meta->value ? meta->value->range() : Range());
}

Converter rounding(Fn fn) {
  return [fn](const Call& c) { return rounded(c, fn, c.at(0)); };
}

// `fn` is eq, lt or le, of the operands in this order or the other.
Converter comparison(Fn fn, bool swapped, bool negated = false) {
  return [=](const Call& c) {
    const Datum &a = c.at(swapped ? 1 : 0), &b = c.at(swapped ? 0 : 1);
    const std::optional<Ratio> left = exact_ratio(a), right = exact_ratio(b);
    Expr holds;
    if (left && right) {
      const Expr x = left->over * right->under, y = right->over * left->under;
      holds = fn == Fn::eq ? equal(x, y) : fn == Fn::lt ? less(x, y) : 1 - less(y, x);
    } else {
      holds = size_from(map(fn, real_value(c, a), real_value(c, b)), {0, 1});
    }
    return Datum::boolean(negated ? 1 - holds : holds);
  };
}

Converter bitwise(Fn fn, IntegerFunction on_booleans) {
  return [=](const Call& c) -> Datum {
    const Expr a = whole(c.at(0)), b = whole(c.at(1));
    if (c.at(0).kind == Datum::Kind::boolean && c.at(1).kind == Datum::Kind::boolean) {
      return Datum::boolean(on_booleans(a, b));
    }
    return size_from(map(fn, size_value(c.network(), a), size_value(c.network(), b)));
  };
}

Datum if_then_else(const Call& c) {
  const Datum &a = c.at(1), &b = c.at(2);
  if (is_real(a) || is_real(b)) {
    return Datum::real(
        select(value_of(c.network(), c.at(0), DType::boolean), real_value(c, a), real_value(c, b)));
  }
  const Expr chosen = choose(whole(c.at(0)), whole(a), whole(b));
  return a.kind == Datum::Kind::boolean ? Datum::boolean(chosen) : chosen;
}

Datum negate(const Call& c) {
  return is_real(c.at(0)) ? real_arithmetic(c, Fn::mul, c.at(0), Expr(-1)) : -whole(c.at(0));
}

Datum absolute(const Call& c) {
  if (is_real(c.at(0))) return Datum::real(map(Fn::abs, real_value(c, c.at(0))));
  return max(whole(c.at(0)), -whole(c.at(0)));
}

Datum item(const Call& c) {
  const Value x = reshape(c.self(), {});
  if (is_float(x.dtype())) return Datum::real(cast(x, DType::f64));
  if (x.dtype() == DType::boolean) return Datum::boolean(size_from(x, {0, 1}));
  const aten::Meta* meta = c.recorded_result();
  return size_from(x, meta != nullptr && meta->value ? meta->value->range() : Range());
}

// Strides are eager's, which a network does not have: tracing's record of them is the answer.
Datum recorded_integer(const Call& c) {
  c.ignore({"self", "dim"});
  const Tensor* tensor = c.at(0).tensor;
  if (tensor != nullptr && (tensor->layout().row_major_instead || !tensor->layout().doubt.empty())) return {};
  const aten::Meta* meta = c.recorded_result();
  const std::optional<Expr> value = meta != nullptr ? c.scope().known(meta->value) : std::nullopt;
  return value ? Datum(*value) : Datum();
}

Datum is_contiguous(const Call& c) {
  const Tensor* tensor = c.at(0).tensor;
  refuse_unless(tensor != nullptr && c.text("memory_format", "contiguous_format") == "contiguous_format",
                "only the default memory format is supported");
  c.scope().memory().rely_on(tensor->layout(), c.node());
  return Datum::boolean(memory_order(tensor->layout()) == all_axes(c.self().rank()) ? 1 : 0);
}

Datum assert_number(const Call& c) {
  c.network().guard(1 - equal(whole(c.at(0)), 0), c.text("assert_msg"));
  return {};
}

Datum assert_tensor(const Call& c) {
  check(cast(c.self(), DType::boolean), c.text("assert_msg", "an assertion in the model failed"));
  return {};
}

Converter constrain_range(std::optional<Expr> lowest) {
  return [lowest = std::move(lowest)](const Call& c) {
    const Expr size = whole(c.at(0)), low = c.size("min", lowest.value_or(size)), high = c.size("max", size);
    c.network().guard(min(less(low, size + 1), less(size, high + 1)),
                      str("the model needs ", size, " to be from ", low, " to ", high));
    return Datum();
  };
}

Datum sum_of_sizes(const Call& c) {
  Expr total = 0;
  for (size_t i = 0; i < c.count(); ++i) total = total + whole(c.at(i));
  return total;
}

Datum nothing(const Call& c) {
  for (size_t i = 0; i < c.count(); ++i) c.at(i);
  return {};
}

}  // namespace

Rows numbers_converters() {
  return {
      {"sym_size.int size.int", [](const Call& c) { return c.self().size(c.axis("dim", c.self().rank())); }},
      {"sym_numel", [](const Call& c) { return count_of(c.self().shape()); }},
      {"sym_stride.int sym_storage_offset", recorded_integer},
      {"sym_is_contiguous", is_contiguous},
      {"item _local_scalar_dense", item},
      {"is_nonzero",
       [](const Call& c) { return Datum::boolean(size_from(cast(c.self(), DType::boolean), {0, 1})); }},
      {"_operator::add", arithmetic(Fn::add, operator+)},
      {"torch::sym_sum", sum_of_sizes},
      {"_operator::sub", arithmetic(Fn::sub, operator-)},
      {"_operator::mul", arithmetic(Fn::mul, operator*)},
      {"torch::sym_min builtins::min", arithmetic(Fn::min, min)},
      {"torch::sym_max builtins::max", arithmetic(Fn::max, max)},
      {"_operator::truediv", [](const Call& c) { return real_arithmetic(c, Fn::div, c.at(0), c.at(1)); }},
      {"_operator::floordiv", integers_only(floordiv)},
      {"_operator::mod", integers_only(mod)},
      {"_operator::lshift", shift(true)},
      {"_operator::rshift", shift(false)},
      {"_operator::pow math::pow", power},
      {"_operator::neg", negate},
      {"_operator::pos", [](const Call& c) { return c.at(0); }},
      {"_operator::abs builtins::abs", absolute},
      {"_operator::eq", comparison(Fn::eq, false)},
      {"_operator::ne", comparison(Fn::eq, false, true)},
      {"_operator::lt", comparison(Fn::lt, false)},
      {"_operator::le", comparison(Fn::le, false)},
      {"_operator::gt", comparison(Fn::lt, true)},
      {"_operator::ge", comparison(Fn::le, true)},
      {"_operator::and_", bitwise(Fn::bit_and, min)},
      {"_operator::or_", bitwise(Fn::bit_or, max)},
      {"_operator::xor", bitwise(Fn::bit_xor, [](const Expr& a, const Expr& b) { return 1 - equal(a, b); })},
      {"torch::sym_not", [](const Call& c) { return Datum::boolean(equal(whole(c.at(0)), 0)); }},
      {"torch::sym_ite", if_then_else},
      {"torch::sym_float builtins::float",
       [](const Call& c) { return real_of(real_value(c, c.at(0)), ratio_of(c.at(0))); }},
      {"torch::sym_int math::trunc builtins::int", rounding(Fn::trunc)},
      {"math::floor", rounding(Fn::floor)},
      {"math::ceil", rounding(Fn::ceil)},
      {"builtins::round", rounding(Fn::round)},
      {"torch::sym_sqrt torch::_sym_sqrt math::sqrt",
       [](const Call& c) { return Datum::real(map(Fn::sqrt, real_value(c, c.at(0)))); }},
      {"_assert_scalar", assert_number},
      {"_assert_async", assert_tensor},
      {"sym_constrain_range", constrain_range({})},
      {"sym_constrain_range_for_size", constrain_range(0)},
      // Every type has been checked against the graph's record already.
      {"_assert_tensor_metadata", nothing},
  };
}

}  // namespace kilnrt
