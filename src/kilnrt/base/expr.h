// Symbolic integers. One type serves for tensor sizes, for conditions on them and for the index
// arithmetic of kernels. Expressions are immutable and are simplified as they are made.
#pragma once

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace kilnrt {

// Both ends are included. An end at plus or minus `unbounded` is open.
struct Range {
  static constexpr int64_t unbounded = INT64_MAX;
  int64_t min = -unbounded;
  int64_t max = unbounded;
};

class Expr {
 public:
  enum class Kind : uint8_t { constant, symbol, sum, product, floordiv, mod, min, max };
  struct Node;
  struct Term;

  Expr(int64_t value = 0) : value_(value) {}
  explicit Expr(std::shared_ptr<const Node> node) : node_(std::move(node)) {}

  // A new unknown, distinct from every other whatever its name.
  static Expr symbol(std::string name, Range range);
  // A new loop variable, a symbol that takes the values 0 to extent - 1.
  static Expr variable(const Expr& extent);

  Kind kind() const;
  bool is_constant() const { return node_ == nullptr; }
  bool is_symbol() const { return kind() == Kind::symbol; }
  bool is_variable() const;
  int64_t value() const;  // throws UnsupportedError unless constant
  Range range() const;

  const std::string& name() const;  // of a symbol
  const Expr& extent() const;       // of a variable

  // The factors of a product, or the two operands of floordiv, mod, min and max.
  const std::vector<Expr>& operands() const;
  // Any expression is offset() plus the sum of its terms().
  std::vector<Term> terms() const;
  int64_t offset() const;

  // Structural: equal expressions have equal values, but not always the reverse.
  bool operator==(const Expr& other) const;
  size_t hash() const;
  const Node* node() const { return node_.get(); }

 private:
  std::shared_ptr<const Node> node_;
  int64_t value_ = 0;
};

struct Expr::Term {
  int64_t coefficient;
  Expr factor;  // neither a constant nor a sum
};

// A fixed order for containers. It says nothing of values: see provably_less.
struct ExprOrder {
  bool operator()(const Expr& a, const Expr& b) const;
};

template <typename T>
using ExprMap = std::map<Expr, T, ExprOrder>;
using SymbolValues = ExprMap<int64_t>;

Expr operator+(const Expr& a, const Expr& b);
Expr operator-(const Expr& a, const Expr& b);
Expr operator-(const Expr& a);
Expr operator*(const Expr& a, const Expr& b);
// Division rounds down and the remainder has the divisor's sign, as in Python. By zero, both are 0.
Expr floordiv(const Expr& a, const Expr& b);
Expr ceildiv(const Expr& a, const Expr& b);
Expr mod(const Expr& a, const Expr& b);
Expr min(const Expr& a, const Expr& b);
Expr max(const Expr& a, const Expr& b);

// Conditions are expressions worth 1 or 0: `min` is their and, `max` their or, `1 - c` their not.
Expr less(const Expr& a, const Expr& b);
Expr equal(const Expr& a, const Expr& b);

// True only if it holds for every value of the symbols.
bool provably_less(const Expr& a, const Expr& b);
bool provably_at_most(const Expr& a, const Expr& b);
bool provably_multiple(const Expr& a, int64_t of);

// The symbols and variables in `e`, each once, oldest first.
std::vector<Expr> symbols_of(const Expr& e);
bool depends_on(const Expr& e, const Expr& symbol);
// The c for which e is c * symbol plus something free of the symbol, if there is one.
std::optional<Expr> stride_of(const Expr& e, const Expr& symbol);

// Replaces symbols, all at once.
Expr substitute(const Expr& e, const ExprMap<Expr>& replacements);
// Throws Error if a symbol has no value, or on overflow.
int64_t evaluate(const Expr& e, const SymbolValues& values);

std::ostream& operator<<(std::ostream& out, const Expr& e);

}  // namespace kilnrt
#pragma GCC visibility pop
