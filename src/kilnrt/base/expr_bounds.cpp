// What is known of an expression's value: its range, proofs of order, and min and max.
#include <algorithm>

#include "kilnrt/base/expr_node.h"

namespace kilnrt {
namespace {

using Kind = Expr::Kind;
using Wide = __int128;
constexpr int64_t open_end = Range::unbounded;

// Open ends become so large that no sum of closed ones brings them back.
Wide widen(int64_t end) { return end >= open_end || end <= -open_end ? Wide{end} << 32 : Wide{end}; }

// A closed end that overflows is pulled in, which only loosens it.
Range narrow(Wide low, Wide high) {
  return {static_cast<int64_t>(std::clamp<Wide>(low, -open_end, open_end - 1)),
          static_cast<int64_t>(std::clamp<Wide>(high, 1 - open_end, open_end))};
}

Range multiply(Range a, Range b) {
  const auto [low, high] =
      std::minmax({Wide{a.min} * b.min, Wide{a.min} * b.max, Wide{a.max} * b.min, Wide{a.max} * b.max});
  return narrow(low, high);
}

Range add(Range a, Range b) { return narrow(widen(a.min) + widen(b.min), widen(a.max) + widen(b.max)); }

Range divide(Range a, Range b) {
  if (b.min < 0) return {};
  const int64_t least = std::max<int64_t>(b.min, 1);
  const int64_t most = std::max<int64_t>(b.max, 1);
  Range quotient;
  if (a.min > -open_end) quotient.min = detail::floor_quotient(a.min, a.min < 0 ? least : most);
  if (a.max < open_end) quotient.max = detail::floor_quotient(a.max, a.max < 0 ? most : least);
  if (b.min == 0) quotient = {std::min<int64_t>(quotient.min, 0), std::max<int64_t>(quotient.max, 0)};
  return quotient;
}

bool has_variable(const Expr& e) { return !e.is_constant() && e.node()->has_variable; }

// A bound that is free of loop variables, if one is known. It uses their symbolic extents, which
// ranges cannot hold.
std::optional<Expr> bound(const Expr& e, bool upper) {
  if (!has_variable(e)) return e;
  if (e.kind() == Kind::sum) {
    Expr total = e.offset();
    for (const auto& [coefficient, factor] : e.terms()) {
      const auto part = bound(factor, upper == (coefficient > 0));
      if (!part) return std::nullopt;
      total = total + *part * coefficient;
    }
    return total;
  }
  const auto& parts = e.operands();
  if (upper && std::ranges::all_of(parts, [](const Expr& part) { return part.range().min >= 0; })) {
    if (e.is_variable()) return e.extent() - 1;
    if (e.kind() == Kind::mod && !has_variable(parts[1])) return parts[1] - 1;
    if (e.kind() == Kind::floordiv && !has_variable(parts[1])) {
      if (const auto top = bound(parts[0], true)) return floordiv(*top, parts[1]);
    }
    if (e.kind() == Kind::product) {
      Expr product = 1;
      for (const Expr& part : parts) {
        const auto top = bound(part, true);
        if (!top) return std::nullopt;
        product = product * *top;
      }
      return product;
    }
  }
  const int64_t end = upper ? e.range().max : e.range().min;
  return std::abs(end) < open_end ? std::optional<Expr>(end) : std::nullopt;
}

bool never_negative(const Expr& e, int depth = 0) {
  if (e.range().min >= 0) return true;
  if (e.range().max < 0 || depth > 3) return false;
  // A min or a max is one of its operands.
  for (const Expr::Term& term : e.terms()) {
    const Expr& factor = term.factor;
    if (factor.kind() != Kind::min && factor.kind() != Kind::max) continue;
    const auto holds_for = [&](const Expr& operand) {
      const bool huge = operand.is_constant() && widen(operand.value()) / (Wide{1} << 48) != 0;
      return !huge && never_negative(e + (operand - factor) * term.coefficient, depth + 1);
    };
    const bool either = (factor.kind() == Kind::max) == (term.coefficient > 0);
    return either ? std::ranges::any_of(factor.operands(), holds_for)
                  : std::ranges::all_of(factor.operands(), holds_for);
  }
  if (!has_variable(e)) return false;
  const auto least = bound(e, false);
  return least && never_negative(*least, depth + 1);
}

// Keeps limits such as a slice's INT64_MAX out of arithmetic, where they would overflow.
bool is_huge(const Expr& e) { return e.offset() > (int64_t{1} << 61) || e.offset() < -(int64_t{1} << 61); }

Expr extreme(Kind kind, const Expr& a, const Expr& b) {
  if (provably_at_most(a, b)) return kind == Kind::min ? a : b;
  if (provably_at_most(b, a)) return kind == Kind::min ? b : a;
  const bool ordered = ExprOrder{}(a, b);
  return detail::make_expr({.kind = kind, .operands = {ordered ? a : b, ordered ? b : a}});
}

}  // namespace

Range detail::range_of(const Expr::Node& node) {
  const auto of = [&](size_t i) { return node.operands[i].range(); };
  Range range = node.kind == Kind::sum ? Range{node.offset, node.offset} : Range{1, 1};
  switch (node.kind) {
    case Kind::sum:
      for (size_t i = 0; i < node.operands.size(); ++i) {
        range = add(range, multiply(of(i), {node.coefficients[i], node.coefficients[i]}));
      }
      return range;
    case Kind::product:
      for (size_t i = 0; i < node.operands.size(); ++i) range = multiply(range, of(i));
      return range;
    case Kind::floordiv:
      return divide(of(0), of(1));
    case Kind::mod: {
      if (of(1).min < 0) return {};
      const int64_t top = of(1).max == open_end ? open_end : std::max<int64_t>(of(1).max, 1) - 1;
      return {0, of(0).min >= 0 ? std::min(top, of(0).max) : top};
    }
    case Kind::min:
      return {std::min(of(0).min, of(1).min), std::min(of(0).max, of(1).max)};
    default:
      return {std::max(of(0).min, of(1).min), std::max(of(0).max, of(1).max)};
  }
}

bool provably_at_most(const Expr& a, const Expr& b) {
  if (a.is_constant() && b.is_constant()) return a.value() <= b.value();
  const bool both_open = a.range().max == open_end && !b.is_constant();
  if (a.range().max <= b.range().min && !both_open) return true;
  return !is_huge(a) && !is_huge(b) && never_negative(b - a);
}

bool provably_less(const Expr& a, const Expr& b) {
  if (a.range().max < b.range().min) return true;
  return !is_huge(a) && !is_huge(b) && never_negative(b - a - 1);
}

bool provably_multiple(const Expr& a, int64_t of) { return mod(a, of) == 0; }

Expr min(const Expr& a, const Expr& b) { return extreme(Kind::min, a, b); }
Expr max(const Expr& a, const Expr& b) { return extreme(Kind::max, a, b); }

Expr less(const Expr& a, const Expr& b) {
  if (provably_less(a, b)) return 1;
  if (provably_at_most(b, a)) return 0;
  return min(max(b - a, 0), 1);
}

Expr equal(const Expr& a, const Expr& b) { return a == b ? 1 : 1 - max(less(a, b), less(b, a)); }

}  // namespace kilnrt
