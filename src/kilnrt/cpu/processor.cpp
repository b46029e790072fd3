// Picks the build of the primitives that suits this processor.
#include <sys/syscall.h>
#include <unistd.h>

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

const std::string& limit() {
  static const std::string name = [] {
    const char* variable = std::getenv("KILNRT_CPU_ISA");
    std::string given = variable != nullptr && *variable != 0 ? variable : "amx";
    require(given == "baseline" || given == "avx2" || given == "avx512" || given == "amx",
            "KILNRT_CPU_ISA must be baseline, avx2, avx512 or amx, but is '", given, "'");
    return given;
  }();
  return name;
}

const Primitives& choose() {
  const Primitives* best = &baseline::table;
  for (const Build& build : builds()) {
    if (build.runs) best = build.table;
    if (limit() == build.table->name) break;
  }
  return *best;
}

Extension extension_for([[maybe_unused]] DType dtype) {
#ifdef __x86_64__
  if (&primitives() != &avx512::table) return Extension::none;
  // Linux lets a process use tiles only once it has asked.
  constexpr int request_permission = 0x1023, tile_data = 18;
  static const bool has_amx = limit() == "amx" && __builtin_cpu_supports("avx512bf16") &&
                              syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
  if (has_amx) return Extension::amx;
  // Intel's bfloat16 dot products are no quicker than its float32 arithmetic.
  if (dtype == DType::i8 ? __builtin_cpu_supports("avx512vnni")
                         : __builtin_cpu_supports("avx512bf16") && !__builtin_cpu_is("intel"))
    return Extension::dot_products;
#endif
  return Extension::none;
}

}  // namespace

const Primitives& primitives() {
  static const Primitives& chosen = choose();
  return chosen;
}

const NarrowKernel* narrow_kernel(DType dtype) {
  return dtype == DType::i8 || dtype == DType::bf16 ? primitives().narrow_kernel(dtype, extension_for(dtype))
                                                    : nullptr;
}

}  // namespace kilnrt::cpu
