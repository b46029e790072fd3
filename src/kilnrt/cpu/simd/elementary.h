// The float32 functions that models spend their time in. The polynomials are minimax fits of the
// relative error, and the results are within two units in the last place.
#pragma once

#include "kilnrt/cpu/simd/vector.h"

namespace kilnrt::cpu::KILNRT_ISA {

constexpr float infinity = __builtin_inff();

// The coefficients start with the highest power.
template <typename... Rest>
KILNRT_INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  auto sum = splat<Floats>(first);
  ((sum = multiply_add(sum, x, splat<Floats>(rest))), ...);
  return sum;
}

KILNRT_INLINE Floats absolute(Floats x) { return bits_as<Floats>(bits_as<Ints>(x) & INT32_MAX); }

// `magnitude` is not negative.
KILNRT_INLINE Floats with_sign_of(Floats x, Floats magnitude) {
  return bits_as<Floats>(bits_as<Ints>(magnitude) | (bits_as<Ints>(x) & INT32_MIN));
}

// Adding this to a small number rounds it to an integer, which lands in the low bits.
constexpr float rounder = 0x1.8p23F;

// 2^n, for n from -126 to 127, given n + rounder.
KILNRT_INLINE Floats power_of_two(Floats shifted) {
  return bits_as<Floats>((bits_as<Ints>(shifted) + 127) << 23);
}

// exp(x) = 2^n * (1 + excess)
struct Exponential {
  Floats n, excess;
};

KILNRT_INLINE Exponential split_exponential(Floats x) {
  const Floats n = multiply_add(x, splat<Floats>(1.44269504F), splat<Floats>(rounder)) - rounder;
  // log(2) in two parts, the first so short that its product is exact.
  const Floats rough = multiply_add(n, splat<Floats>(-0.693359375F), x);
  const Floats r = multiply_add(n, splat<Floats>(2.12194440e-4F), rough);
  const Floats tail = polynomial(r, 0.00138706458F, 0.00836625975F, 0.0416674353F, 0.166665465F, 0.49999997F);
  return {n, multiply_add(tail, r * r, r)};
}

// x * 2^n, for whole n up to 250 in size.
KILNRT_INLINE Floats scaled(Floats x, Floats n) {
#if KILNRT_VECTOR_BYTES == 64
  return _mm512_maskz_scalef_ps(-1, x, n);
#else
  const Floats half = multiply_add(n, splat<Floats>(0.5F), splat<Floats>(rounder));
  return x * power_of_two(half) * power_of_two(n - (half - rounder) + rounder);
#endif
}

KILNRT_INLINE Floats exp(Floats x) {
  // Lanes that vanish are computed from 0 instead, because underflow is slow on some processors.
  const Ints vanishes = x < -104.0F;
  const auto [n, excess] = split_exponential(vanishes ? 0.0F : no_more_than(89, x));
  return vanishes ? 0.0F : scaled(excess + 1, n);
}

KILNRT_INLINE Floats expm1(Floats x) {
  const auto [n, excess] = split_exponential(no_less_than(-20, no_more_than(89, x)));
  // Halved, because 2^128 is too large.
  const Floats half = power_of_two(n + (rounder - 1));
  return absolute(x) < 0x1p-25F ? x : 2 * multiply_add(half, excess, half - 0.5F);
}

KILNRT_INLINE Floats log1p(Floats x) {
  // 1 + x = 2^n * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
  const auto bits = bits_as<Ints>(x + 1);
  const Ints n = (bits - 0x3f3504f3) >> 23;
  const auto scale = bits_as<Floats>((127 - n) << 23);
  // Taken from x, f has the bits that 1 + x lost.
  const Floats f = n > 60 ? bits_as<Floats>(bits - (n << 23)) - 1 : multiply_add(x, scale, scale - 1);
  const Floats tail = polynomial(f, -0.07622917F, 0.129100695F, -0.132454231F, 0.141810417F, -0.166086659F,
                                 0.200020045F, -0.250016034F, 0.333333254F, -0.499999881F);
  const Floats result =
      multiply_add(convert_to<float>(n), splat<Floats>(0.693147181F), multiply_add(tail, f * f, f));
  const Floats below = x == -1.0F ? splat<Floats>(-infinity) : splat<Floats>(__builtin_nanf(""));
  const Floats inside = x == 0.0F ? x : x < infinity ? result : x;
  return x <= -1.0F ? below : inside;
}

KILNRT_INLINE Floats tanh(Floats x) {
  const Floats a = no_more_than(10, absolute(x)), square = a * a;
  const Floats tail =
      polynomial(square, -0.00571620278F, 0.0206497088F, -0.0537431724F, 0.133314863F, -0.333332837F);
  const auto [n, excess] = split_exponential(a + a);
  const Floats power = power_of_two(n + rounder);
  const Floats far = 1 - 2 / multiply_add(power, excess, power + 1);
  return with_sign_of(x, a > 0.625F ? far : multiply_add(tail * square, a, a));
}

KILNRT_INLINE Floats erf(Floats x) {
  const Floats a = no_more_than(4, absolute(x));
  const Floats tail = polynomial(a * a, -0.000603033404F, 0.00500087859F, -0.0267718174F, 0.112819575F,
                                 -0.376125067F, 0.128379151F);
  // Further out, log2(1 - erf) is close to a polynomial.
  const Floats exponent = polynomial(a - 0.875F, 0.000465283607F, -0.00360439974F, 0.0170426425F,
                                     -0.0680760965F, -1.19234598F, -3.50607395F, -2.21139812F);
  const Floats shifted = exponent + rounder;
  const Floats minus_power = polynomial(exponent - (shifted - rounder), -0.000153315108F, -0.00133911439F,
                                        -0.00961849466F, -0.0555035919F, -0.240226477F, -0.693147182F, -1.0F);
  const Floats far = multiply_add(minus_power, power_of_two(shifted), splat<Floats>(1));
  return with_sign_of(x, a > 0.875F ? far : multiply_add(tail, a, a));
}

}  // namespace kilnrt::cpu::KILNRT_ISA
