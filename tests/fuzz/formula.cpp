// Sizes and guards, which a .pt2 file holds as Python expressions.
#include "kilnrt/program/formula.h"

#include "target.h"

void parse(std::string_view input) {
  using namespace kilnrt;
  aten::assumptions_of({std::string(input)}, {});
  const std::optional<aten::Formula> formula = aten::parse_formula(input);
  if (!formula) return;
  std::map<std::string, Expr> symbols;
  const auto symbol = [&](const std::string& name) {
    const Range range = name.starts_with('s') ? Range{1, 1024} : Range{};
    return symbols.try_emplace(name, Expr::symbol(name, range)).first->second;
  };
  try {
    aten::size_in(*formula, symbol);
  } catch (const Error&) {
    // Overflow, which the program's reader reports as a FormatError.
  }
}
