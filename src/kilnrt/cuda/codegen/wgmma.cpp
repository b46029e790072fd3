#include "kilnrt/cuda/codegen/wgmma.h"

namespace kilnrt::cuda {

void define_wgmma(Source& source, const char* function, DType dtype, int columns, bool a_in_registers,
                  bool adds) {
  int count = 0;
  const auto slots = [&](int more) {
    std::vector<std::string> names;
    while (std::ssize(names) < more) names.push_back(str("%", count++));
    return more == 1 ? names[0] : "{" + join(names) + "}";
  };
  const std::vector<std::string> operands = {slots(columns / 2), slots(a_in_registers ? 4 : 1), slots(1)};
  std::vector<std::string> sums(columns / 2);
  const bool is_int = dtype == DType::i8;
  for (size_t i = 0; i < sums.size(); ++i)
    sums[i] = str(adds ? "\"+" : "\"=", is_int ? "r" : "f", "\"(d[", i, "])");
  const char* type = is_int ? "s8" : dtype == DType::f32 ? "tf32" : stored_type(dtype);
  const char* transposes = a_in_registers ? ", 1" : is_half(dtype) ? ", 0, 0" : "";
  source.line("DEVICE void ", function, is_int ? "(int* d, " : "(float* d, ",
              a_in_registers ? "const unsigned* a" : "u64 a", ", u64 b) {");
  source.line("asm volatile(\"wgmma.mma_async.sync.aligned.m64n", columns, "k", 32 / size_of(dtype),
              is_int ? ".s32." : ".f32.", type, ".", type, " ", join(operands), ", ", int{adds},
              is_int ? "" : ", 1, 1", transposes, ";\" : ", join(sums), " : ",
              a_in_registers ? R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))" : R"("l"(a))",
              ", \"l\"(b));\n}");
}

}  // namespace kilnrt::cuda
