#include "kilnrt/program/axis_names.h"

#include <algorithm>

#include "kilnrt/program/formula.h"

namespace kilnrt::aten {
namespace {

constexpr std::string_view digits = "0123456789";
constexpr std::string_view word_letters = "0123456789_ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

// The Python package reads sizes as Python expressions.
constexpr std::string_view keywords =
    " False None True and as assert async await break class continue def del elif else except finally for "
    "from global if import in is lambda nonlocal not or pass raise return try while with yield ";

// As those of tracing and of the converters are.
bool is_numbered(const std::string& name) {
  return name.size() > 1 && name.find_first_of("sud") == 0 && name.find_first_not_of(digits, 1) == name.npos;
}

bool is_identifier(const std::string& name) {
  return !name.empty() && name.find_first_not_of(word_letters) == name.npos &&
         name.find_first_of(digits) != 0 && keywords.find(" " + name + " ") == keywords.npos;
}

}  // namespace

void AxisNames::offer(const std::string& symbol, const std::string& name) {
  // A size that depends on data keeps its number.
  if (!symbol.starts_with("s") || names_.contains(symbol) || !is_identifier(name) || is_numbered(name))
    return;
  if (taken_.insert(name).second) names_[symbol] = name;
}

void AxisNames::offer_to_size(const std::string& formula, const std::string& name) {
  const std::optional<Formula> parsed = parse_formula(formula);
  if (!parsed) return;
  std::map<std::string, Expr> symbols;
  const std::optional<Expr> size = size_in(*parsed, [&](const std::string& symbol) {
    return symbols.try_emplace(symbol, Expr::symbol(symbol, {.min = 0})).first->second;
  });
  if (size && symbols.size() == 1) offer(symbols.begin()->first, size->is_symbol() ? name : name + "_unit");
}

std::string AxisNames::in(const std::string& text) const {
  std::string renamed;
  for (size_t at = 0; at < text.size();) {
    const size_t end = std::clamp(text.find_first_not_of(word_letters, at), at + 1, text.size());
    const std::string word = text.substr(at, end - at);
    renamed += names_.contains(word) ? names_.at(word) : word;
    at = end;
  }
  return renamed;
}

}  // namespace kilnrt::aten
