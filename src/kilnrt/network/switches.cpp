#include "kilnrt/network/switches.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "kilnrt/base/error.h"

namespace kilnrt {

bool is_enabled(std::string_view rewrite) {
  constexpr auto names = std::to_array<std::string_view>(
      {"simplify", "fold_scales", "merge_products", "recognize_attention", "fuse", "chain", "all"});
  const char* setting = std::getenv("KILNRT_DISABLE");
  if (setting == nullptr) return true;
  bool enabled = true;
  std::istringstream list(setting);
  for (std::string name; std::getline(list, name, ',');) {
    require(std::ranges::count(names, name) == 1, "KILNRT_DISABLE lists '", name, "', which is none of ",
            join(names));
    enabled = enabled && name != rewrite && name != "all";
  }
  return enabled;
}

}  // namespace kilnrt
