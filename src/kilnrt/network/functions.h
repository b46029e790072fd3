// The one table of scalar functions, shared by the network's Map layer and by kernels.
#pragma once

#include <cstdint>
#include <string_view>

#include "kilnrt/base/dtype.h"

#pragma GCC visibility push(default)
namespace kilnrt {

// The operand types that a function takes.
enum class Domain : uint8_t { floats, numbers, integers, bits /* integers and bool */, any };

// X(name, operands, domain). Operands share one type, which is also the result's, except that
// comparisons give bool, select's first operand is bool, and the casts give the type asked for.
// Floating functions are C's. Integers wrap around.
// clang-format off
#define KILNRT_FUNCTIONS(X)                                                                        \
  X(exp, 1, floats) X(exp2, 1, floats) X(expm1, 1, floats)                                         \
  X(log, 1, floats) X(log2, 1, floats) X(log10, 1, floats) X(log1p, 1, floats)                     \
  X(sqrt, 1, floats) X(rsqrt, 1, floats)                                                           \
  X(sin, 1, floats) X(cos, 1, floats) X(tan, 1, floats)                                            \
  X(asin, 1, floats) X(acos, 1, floats) X(atan, 1, floats)                                         \
  X(sinh, 1, floats) X(cosh, 1, floats) X(tanh, 1, floats)                                         \
  X(asinh, 1, floats) X(acosh, 1, floats) X(atanh, 1, floats)                                      \
  X(erf, 1, floats) X(erfc, 1, floats) X(lgamma, 1, floats)                                        \
  X(ceil, 1, floats) X(floor, 1, floats) X(trunc, 1, floats)                                       \
  X(round, 1, floats)      /* ties go to even */                                                   \
  X(abs, 1, numbers) X(neg, 1, numbers)                                                            \
  X(bit_not, 1, bits)      /* logical on bool */                                                   \
  X(cast, 1, any)          /* as C++; floats reach narrow integers through i64, and wrap */        \
  X(bitcast, 1, numbers)   /* between f32 and i32, or f64 and i64 */                               \
  X(add, 2, numbers) X(sub, 2, numbers) X(mul, 2, numbers)                                         \
  X(div, 2, numbers)       /* integers truncate; by zero they give 0, and never trap */            \
  X(rem, 2, numbers)       /* has the dividend's sign, as fmod; integers by zero give 0 */         \
  X(pow, 2, numbers)       /* an integer's negative power is 0, unless the base is 1 or -1 */      \
  X(atan2, 2, floats)                                                                              \
  X(min, 2, any) X(max, 2, any) /* NaN wins */                                                     \
  X(bit_and, 2, bits) X(bit_or, 2, bits) X(bit_xor, 2, bits)                                       \
  X(shl, 2, integers) X(shr, 2, integers) /* a negative or large count shifts all bits out */      \
  X(eq, 2, any) X(ne, 2, any) X(lt, 2, any) X(le, 2, any)                                          \
  X(select, 3, any)
// clang-format on

enum class Fn : uint8_t {
#define KILNRT_ENUMERATOR(name, operands, domain) name,
  KILNRT_FUNCTIONS(KILNRT_ENUMERATOR)
#undef KILNRT_ENUMERATOR
};

std::string_view name_of(Fn fn);
int operand_count(Fn fn);
bool accepts(Fn fn, DType type);
constexpr bool is_comparison(Fn fn) { return fn >= Fn::eq && fn <= Fn::le; }

// What a reduction with add, mul, min or max starts from.
Scalar identity_of(Fn fn, DType type);

}  // namespace kilnrt
#pragma GCC visibility pop
