// The functions of <cmath>.
#include <sleef.h>

#include <cmath>

#include "kilnrt/cpu/simd/elementary.h"

#if KILNRT_VECTOR_BYTES == 64
#define KILNRT_SLEEF(name, suffix) Sleef_##name##f16##suffix, Sleef_##name##d8##suffix
#elif KILNRT_VECTOR_BYTES == 32
#define KILNRT_SLEEF(name, suffix) Sleef_##name##f8##suffix, Sleef_##name##d4##suffix
#else
#define KILNRT_SLEEF(name, suffix) Sleef_##name##f4##suffix, Sleef_##name##d2##suffix
#endif

#define KILNRT_LIBM(name) ::name##f, static_cast<double (*)(double)>(::name)

namespace kilnrt::cpu::KILNRT_ISA {
namespace {

template <auto F>
constexpr auto on_vectors = []<typename V>(V first, auto... rest) -> V { return F(first, rest...); };

template <auto Single, auto Double, int Operands = 1>
Primitive vectors(DType type) {
  return type == DType::f32 ? map_vectors<on_vectors<Single>, Operands, float>
                            : map_vectors<on_vectors<Double>, Operands, double>;
}

template <auto Single, auto Double, int Operands = 1>
Primitive elements(DType type) {
  return type == DType::f32 ? map_elements<Single, Operands, float> : map_elements<Double, Operands, double>;
}

template <auto Single, auto Double>
Primitive reciprocals(DType type) {
  return vectors<[](Floats x) { return 1 / Single(x); }, [](Vector<double> x) { return 1 / Double(x); }>(
      type);
}

Primitive find_elementary(Fn fn) {
  switch (fn) {
    case Fn::exp:
      return map_vectors<exp, 1, float>;
    case Fn::expm1:
      return map_vectors<expm1, 1, float>;
    case Fn::log1p:
      return map_vectors<log1p, 1, float>;
    case Fn::tanh:
      return map_vectors<tanh, 1, float>;
    case Fn::erf:
      return map_vectors<erf, 1, float>;
    default:
      return nullptr;
  }
}

}  // namespace

Exponentials exponentiate(float* row, int64_t count, float scale, const float* mask, const Fill* fill) {
  constexpr auto larger = [](auto a, auto b) { return a > b ? a : b; };
  auto peaks = splat<Floats>(-infinity);
  for (int64_t i = 0; i < count; i += lanes) {
    Floats y = load<Floats>(row + i) * scale;
    if (mask) {
      const auto added = load_up_to<Floats>(mask + i, count - i);
      y += added;
      if (fill) y = (added != added) | (added == fill->marker) ? splat<Floats>(fill->value) : y;
    }
    if (count - i < lanes)
      y = lane_numbers(lane_list<lanes>) < static_cast<int32_t>(count - i) ? y : -infinity;
    store(row + i, y);
    peaks = larger(y, peaks);
  }
  // A NaN is passed over here, and reaches the sum below.
  const float peak = fold_lanes(peaks, larger), shift = peak == -infinity ? 0 : peak;
  Floats sums = {};
  for (int64_t i = 0; i < count; i += lanes) {
    const Floats weights = exp(load<Floats>(row + i) - shift);
    store(row + i, weights);
    sums += weights;
  }
  return {fold_lanes(sums, add), peak};
}

Primitive find_math(Fn fn, DType type) {
  if (const Primitive own = find_elementary(fn); own && type == DType::f32) return own;
  switch (fn) {
    case Fn::exp:
      return vectors<KILNRT_SLEEF(exp, _u10)>(type);
    case Fn::exp2:
      return vectors<KILNRT_SLEEF(exp2, _u10)>(type);
    case Fn::expm1:
      return vectors<KILNRT_SLEEF(expm1, _u10)>(type);
    case Fn::log:
      return vectors<KILNRT_SLEEF(log, _u10)>(type);
    case Fn::log2:
      return vectors<KILNRT_SLEEF(log2, _u10)>(type);
    case Fn::log10:
      return vectors<KILNRT_SLEEF(log10, _u10)>(type);
    case Fn::sqrt:
      return vectors<KILNRT_SLEEF(sqrt, )>(type);
    case Fn::rsqrt:
      return reciprocals<KILNRT_SLEEF(sqrt, )>(type);
    case Fn::sin:
      return vectors<KILNRT_SLEEF(sin, _u10)>(type);
    case Fn::cos:
      return vectors<KILNRT_SLEEF(cos, _u10)>(type);
    case Fn::tan:
      return vectors<KILNRT_SLEEF(tan, _u10)>(type);
    case Fn::asin:
      return vectors<KILNRT_SLEEF(asin, _u10)>(type);
    case Fn::acos:
      return vectors<KILNRT_SLEEF(acos, _u10)>(type);
    case Fn::atan:
      return vectors<KILNRT_SLEEF(atan, _u10)>(type);
    case Fn::tanh:
      return vectors<KILNRT_SLEEF(tanh, _u10)>(type);
    case Fn::atanh:
      return vectors<KILNRT_SLEEF(atanh, _u10)>(type);
    case Fn::erf:
      return vectors<KILNRT_SLEEF(erf, _u10)>(type);
    case Fn::ceil:
      return vectors<KILNRT_SLEEF(ceil, )>(type);
    case Fn::floor:
      return vectors<KILNRT_SLEEF(floor, )>(type);
    case Fn::trunc:
      return vectors<KILNRT_SLEEF(trunc, )>(type);
    case Fn::round:
      return vectors<KILNRT_SLEEF(rint, )>(type);
    case Fn::pow:
      return vectors<KILNRT_SLEEF(pow, _u10), 2>(type);
    case Fn::atan2:
      return vectors<KILNRT_SLEEF(atan2, _u10), 2>(type);
    // SLEEF's versions of the rest overflow or underflow before the true result does.
    case Fn::log1p:
      return elements<KILNRT_LIBM(log1p)>(type);
    case Fn::sinh:
      return elements<KILNRT_LIBM(sinh)>(type);
    case Fn::cosh:
      return elements<KILNRT_LIBM(cosh)>(type);
    case Fn::asinh:
      return elements<KILNRT_LIBM(asinh)>(type);
    case Fn::acosh:
      return elements<KILNRT_LIBM(acosh)>(type);
    case Fn::erfc:
      return elements<KILNRT_LIBM(erfc)>(type);
    case Fn::lgamma:
      return elements<KILNRT_LIBM(lgamma)>(type);
    case Fn::rem:
      return elements<::fmodf, static_cast<double (*)(double, double)>(::fmod), 2>(type);
    default:
      return nullptr;
  }
}

}  // namespace kilnrt::cpu::KILNRT_ISA
