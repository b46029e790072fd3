// Names for the symbols of dynamic axes, which tracing calls s18 and the like.
#pragma once  // internal

#include <map>
#include <set>
#include <string>

namespace kilnrt::aten {

class AxisNames {
 public:
  // A symbol takes the first name that is free and can stand in a formula.
  void offer(const std::string& symbol, const std::string& name);
  // The same for the symbol of a size that is nothing else, as SymPy's srepr prints it. The n of 2 * n + 1
  // gets the name with "_unit".
  void offer_to_size(const std::string& formula, const std::string& name);

  // The text with its symbols renamed.
  std::string in(const std::string& text) const;

 private:
  std::map<std::string, std::string> names_;
  std::set<std::string> taken_;
};

}  // namespace kilnrt::aten
