// Picks the build of the primitives that suits this processor.
#include <cstdlib>
#include <vector>

#include "kilnrt/base/error.h"
#include "kilnrt/cpu/simd/primitives.h"

namespace kilnrt::cpu {

namespace baseline {
extern const Primitives table;
}
namespace avx2 {
extern const Primitives table;
}
namespace avx512 {
extern const Primitives table;
}

namespace {

struct Build {
  const Primitives* table;
  bool runs;
};

// From the plainest to the best.
std::vector<Build> builds() {
#ifdef __x86_64__
  const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return {{&baseline::table, true}, {&avx2::table, has_avx2}, {&avx512::table, has_avx512}};
#else
  return {{&baseline::table, true}};
#endif
}

const Primitives& choose() {
  const char* variable = std::getenv("KILNRT_CPU_ISA");
  const std::string limit = variable ? variable : "";
  require(limit.empty() || limit == "baseline" || limit == "avx2" || limit == "avx512",
          "KILNRT_CPU_ISA must be baseline, avx2 or avx512, but is '", limit, "'");
  const Primitives* best = &baseline::table;
  for (const Build& build : builds()) {
    if (build.runs) best = build.table;
    if (limit == build.table->name) break;
  }
  return *best;
}

}  // namespace

const Primitives& primitives() {
  static const Primitives& chosen = choose();
  return chosen;
}

bool has_bf16_products() {
#ifdef __x86_64__
  return &primitives() == &avx512::table && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

}  // namespace kilnrt::cpu
