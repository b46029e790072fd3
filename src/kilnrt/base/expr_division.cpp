// Floor division and remainder. Their rules are what turns a chain of reshapes and transposes back
// into plain strides.
#include <algorithm>
#include <numeric>

#include "kilnrt/base/expr_node.h"

namespace kilnrt {
namespace {

using namespace detail;
using Kind = Expr::Kind;

// dividend = quotient * divisor + rest
struct Split {
  Expr quotient, rest;
};

// The factors of `a` that are left when those of `b` are taken out, if it has them all.
std::optional<Expr> cancel(const Expr& a, const Expr& b) {
  std::vector<Expr> left = factors_of(a);
  for (const Expr& factor : factors_of(b)) {
    const auto found = std::ranges::find(left, factor);
    if (found == left.end()) return std::nullopt;
    left.erase(found);
  }
  return make_product(std::move(left));
}

// One round of long division: takes out the terms that the divisor's leading term divides.
Split split(const Expr& a, const Expr& b) {
  std::vector<Expr::Term> whole;
  const Expr::Term lead = b.is_constant() ? Expr::Term{b.value(), 1} : b.terms().back();
  for (const auto& [coefficient, factor] : a.terms()) {
    if (coefficient % lead.coefficient != 0) continue;
    const auto left = b.is_constant() ? factor : cancel(factor, lead.factor);
    if (left) whole.push_back({coefficient / lead.coefficient, *left});
  }
  const Expr quotient =
      make_sum(std::move(whole), b.is_constant() ? floor_quotient(a.offset(), b.value()) : 0);
  const Expr rest = a - quotient * b;
  if (rest.terms().size() > a.terms().size()) return {0, a};
  return {quotient, rest};
}

bool is_below(const Expr& a, const Expr& limit) { return provably_at_most(0, a) && provably_less(a, limit); }

// As split, but also takes out a quotient that the rest's range settles.
Split divide(const Expr& a, const Expr& b) {
  Split parts = split(a, b);
  const Range range = parts.rest.range();
  if (b.is_constant() && range.min > -Range::unbounded && range.max < Range::unbounded) {
    const int64_t times = floor_quotient(range.min, b.value());
    if (times == floor_quotient(range.max, b.value()))
      return {parts.quotient + times, parts.rest - b * times};
  }
  return parts;
}

// a = unit * high + low, with low below a unit that divides b. Then low has no part in a / b.
struct Digits {
  int64_t unit;
  Expr high, low;
};

std::optional<Digits> split_digits(const Expr& a, const Expr& b) {
  int64_t content = b.offset();
  for (const Expr::Term& term : b.terms()) content = std::gcd(content, term.coefficient);
  std::vector<int64_t> units;
  for (const Expr::Term& term : a.terms()) units.push_back(std::gcd(content, term.coefficient));
  std::ranges::sort(units, std::greater{});
  for (const int64_t unit : units) {
    if (unit == 1) break;
    const Split parts = divide(a, unit);
    if (is_below(parts.rest, unit)) return Digits{unit, parts.quotient, parts.rest};
  }
  return std::nullopt;
}

// m / b, if `a` is x % m and b divides m.
std::optional<Expr> modulus_over(const Expr& a, const Expr& b) {
  if (a.kind() != Kind::mod || a.operands()[1].range().min < 0) return std::nullopt;
  const Split parts = split(a.operands()[1], b);
  return parts.rest == 0 ? std::optional(parts.quotient) : std::nullopt;
}

bool contains_terms(const Expr& sum, const Expr& part) {
  const std::vector<Expr::Term> terms = sum.terms();
  return !part.is_constant() && std::ranges::all_of(part.terms(), [&](const Expr::Term& wanted) {
    return std::ranges::any_of(terms, [&](const Expr::Term& term) {
      return term.coefficient == wanted.coefficient && term.factor == wanted.factor;
    });
  });
}

}  // namespace

Expr floordiv(const Expr& a, const Expr& b) {
  if (a.is_constant() && b.is_constant()) return floor_quotient(a.value(), b.value());
  if (b == 0 || b == 1) return a * b;
  if (b.is_constant() && b.value() < 0) return floordiv(-a, -b);
  if (b.range().min < 0) return make_expr({.kind = Kind::floordiv, .operands = {a, b}});
  const auto [quotient, rest] = divide(a, b);
  if (rest == 0 || is_below(rest, b)) return quotient;
  if (const auto digits = split_digits(rest, b)) {
    return quotient + floordiv(digits->high, split(b, digits->unit).quotient);
  }
  if (rest.kind() == Kind::floordiv && rest.operands()[1].range().min >= 0) {
    return quotient + floordiv(rest.operands()[0], rest.operands()[1] * b);
  }
  if (const auto times = modulus_over(rest, b))
    return quotient + mod(floordiv(rest.operands()[0], b), *times);
  return quotient + make_expr({.kind = Kind::floordiv, .operands = {rest, b}});
}

Expr ceildiv(const Expr& a, const Expr& b) { return floordiv(a + b - 1, b); }

Expr mod(const Expr& a, const Expr& b) {
  if (a.is_constant() && b.is_constant()) return floor_remainder(a.value(), b.value());
  if (b == 0 || b == 1) return 0;
  if (b.is_constant() && b.value() < 0) return -mod(-a, -b);
  if (b.range().min < 0) return make_expr({.kind = Kind::mod, .operands = {a, b}});
  Expr rest = divide(a, b).rest;
  if (rest == 0 || is_below(rest, b)) return rest;
  if (const auto digits = split_digits(rest, b)) {
    return mod(digits->high, split(b, digits->unit).quotient) * digits->unit + digits->low;
  }
  if (modulus_over(rest, b)) return mod(rest.operands()[0], b);
  return make_expr({.kind = Kind::mod, .operands = {rest, b}});
}

Expr detail::rejoin_divisions(const Expr& sum) {
  if (sum.kind() != Kind::sum || sum.operands().size() < 2) return sum;
  std::vector<std::pair<Expr, Expr>> remainders;  // each x % m, with what multiplies it
  for (const auto& [coefficient, product] : sum.terms()) {
    for (const Expr& factor : factors_of(product)) {
      if (factor.kind() != Kind::mod || factor.operands()[1].range().min < 0) continue;
      remainders.emplace_back(factor, make_sum({{coefficient, cancel(product, factor).value_or(1)}}, 0));
    }
  }
  const auto replace = [&](const Expr& low, const Expr& high, const Expr& joined) {
    std::vector<Expr::Term> terms = sum.terms();
    for (const Expr& part : {-low, -high, joined}) {
      for (const Expr::Term& term : part.terms()) terms.push_back(term);
      terms.push_back({1, part.offset()});
    }
    return rejoin_divisions(make_sum(std::move(terms), sum.offset()));
  };
  for (const auto& [low, scale] : remainders) {
    const Expr& x = low.operands()[0];
    const Expr& m = low.operands()[1];
    const Expr quotient = floordiv(x, m);
    if (contains_terms(sum, scale * m * quotient))
      return replace(scale * low, scale * m * quotient, scale * x);
    // m * (x / m % n) + x % m is x % (m * n).
    for (const auto& [high, unused] : remainders) {
      if (high.operands()[0] == quotient && contains_terms(sum, scale * m * high)) {
        return replace(scale * low, scale * m * high, scale * mod(x, m * high.operands()[1]));
      }
    }
  }
  return sum;
}

}  // namespace kilnrt
