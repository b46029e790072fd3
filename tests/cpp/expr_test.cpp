#include <gtest/gtest.h>

#include <random>

#include "kilnrt/base/error.h"
#include "kilnrt/base/half.h"
#include "kilnrt/base/shape.h"

namespace kilnrt {
namespace {

struct Sample {
  Expr expression;
  int64_t value;
};

int64_t python_quotient(int64_t a, int64_t b) { return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0); }

TEST(Expr, SimplifyingNeverChangesAValue) {
  std::mt19937 random(1);
  const auto below = [&](int64_t n) { return static_cast<int64_t>(random() % n); };
  for (int round = 0; round < 1500; ++round) {
    SymbolValues values;
    std::vector<Sample> pool;
    const auto leaf = [&](const Expr& symbol, int64_t value) {
      values[symbol] = value;
      pool.push_back({symbol, value});
    };
    leaf(Expr::symbol("s", {1, 9}), 1 + below(9));
    leaf(Expr::symbol("t", {.min = 2}), 2 + below(9));
    leaf(Expr::variable(pool[0].expression), below(pool[0].value));
    leaf(Expr::variable(pool[1].expression), below(pool[1].value));
    leaf(Expr::variable(8), below(8));
    for (const int64_t number : {-3, 1, 2, 4, 6, 8}) pool.push_back({number, number});
    for (int step = 0; step < 30; ++step) {
      const auto [a, x] = pool[below(std::ssize(pool))];
      const auto [b, y] = pool[below(step % 2 ? 11 : std::ssize(pool))];
      if (y == 0 || std::abs(x) > 10000 || std::abs(y) > 10000 || a.terms().size() > 6) continue;
      const int64_t q = python_quotient(x, y);
      const std::function<Sample()> choices[] = {
          [&] { return Sample{a + b, x + y}; },
          [&] { return Sample{a - b, x - y}; },
          [&] { return Sample{a * b, x * y}; },
          [&] { return Sample{floordiv(a, b), q}; },
          [&] { return Sample{mod(a, b), x - q * y}; },
          [&] { return Sample{floordiv(a, b) * b + mod(a, b), x}; },
          [&] { return Sample{min(a, b), std::min(x, y)}; },
          [&] { return Sample{max(a, b), std::max(x, y)}; },
          [&] { return Sample{less(a, b), x < y}; },
      };
      const Sample made = choices[below(std::ssize(choices))]();
      ASSERT_EQ(evaluate(made.expression, values), made.value)
          << made.expression << " from " << a << " and " << b;
      ASSERT_LE(made.expression.range().min, made.value) << made.expression;
      ASSERT_GE(made.expression.range().max, made.value) << made.expression;
      pool.push_back(made);
    }
  }
}

TEST(Expr, ReshapingThereAndBackCostsNothing) {
  const Expr n = Expr::symbol("n", {1, 64});
  const Expr m = Expr::symbol("m", {.min = 1});
  for (const Shape& shape : {Shape{3, 5, 7}, Shape{n, m, 8}, Shape{4, n, m, 2}, Shape{n, m + 1, 4}}) {
    Shape index;
    for (const Expr& size : shape) index.push_back(Expr::variable(size));
    EXPECT_EQ(unflatten(dot(index, dense_strides(shape)), shape), index) << shape;
    const Expr position = Expr::variable(count_of(shape));
    EXPECT_EQ(dot(unflatten(position, shape), dense_strides(shape)), position) << shape;
  }
}

TEST(Expr, AnOpenSliceEndDoesNotOverflow) {
  const Expr n = Expr::symbol("n", {.min = 0});
  EXPECT_EQ(min(n, INT64_MAX), n);
  EXPECT_EQ(min(n + 3, INT64_MAX), n + 3);
  EXPECT_THROW(Expr(INT64_MAX) * 2, Error);
}

TEST(Half, EveryValueSurvivesAndTiesGoToEven) {
  for (uint16_t bits = 0; bits < 0x7c00; ++bits) {
    ASSERT_EQ(float_to_f16(f16_to_float(bits)), bits);
    if (bits == 0x7bff) continue;
    const float tie = (f16_to_float(bits) + f16_to_float(bits + 1)) / 2;
    ASSERT_EQ(float_to_f16(-tie), 0x8000 | (bits + (bits & 1)));
  }
  EXPECT_EQ(float_to_f16(65520.0F), 0x7c00);
  EXPECT_EQ(bf16_to_float(float_to_bf16(257.0F)), 256.0F);
}

}  // namespace
}  // namespace kilnrt
