// Between a vector's lanes and the narrow types in memory.
#pragma once

#include "kilnrt/base/half.h"
#include "kilnrt/cpu/simd/vector.h"

namespace kilnrt::cpu::KILNRT_ISA {

using Halves = Vector<uint16_t, lanes>;
using Words = Vector<uint32_t>;

// GCC would widen these in two halves, or lane by lane.
template <typename V>
KILNRT_INLINE Ints extended(V x) {
#if KILNRT_VECTOR_BYTES == 64
  if constexpr (sizeof(ElementOf<V>) == 2) {
    return bits_as<Ints>(_mm512_maskz_cvtepu16_epi32(-1, bits_as<__m256i>(x)));
  } else if constexpr (std::is_signed_v<ElementOf<V>>) {
    return bits_as<Ints>(_mm512_maskz_cvtepi8_epi32(-1, bits_as<__m128i>(x)));
  } else {
    return bits_as<Ints>(_mm512_maskz_cvtepu8_epi32(-1, bits_as<__m128i>(x)));
  }
#elif KILNRT_VECTOR_BYTES == 32
  if constexpr (sizeof(ElementOf<V>) == 2) {
    return bits_as<Ints>(_mm256_cvtepu16_epi32(bits_as<__m128i>(x)));
  } else if constexpr (std::is_signed_v<ElementOf<V>>) {
    return bits_as<Ints>(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(&x))));
  } else {
    return bits_as<Ints>(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(&x))));
  }
#else
  return convert_to<int32_t>(x);
#endif
}

// GCC would narrow the lanes one by one.
KILNRT_INLINE Vector<uint8_t, lanes> low_bytes(Ints x) {
#if KILNRT_VECTOR_BYTES == 64
  return bits_as<Vector<uint8_t, lanes>>(_mm512_maskz_cvtepi32_epi8(-1, bits_as<__m512i>(x)));
#elif KILNRT_VECTOR_BYTES == 32
  using Bytes = Vector<uint8_t>;
  const auto b = bits_as<Bytes>(x);
  const auto halves =
      bits_as<Ints>(__builtin_shufflevector(b, b, 0, 4, 8, 12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 16, 20, 24,
                                            28, 16, 16, 16, 16, 16, 16, 16, 16, 16, 16, 16, 16));
  return bits_as<Vector<uint8_t, lanes>>(__builtin_shufflevector(halves, halves, 0, 4));
#else
  return convert_to<uint8_t>(x);
#endif
}

constexpr auto from_bf16 = [](Halves x) { return bits_as<Floats>(extended(x) << 16); };
constexpr auto round_to_bf16 = [](Floats x) {
  const auto bits = bits_as<Words>(x);
#if KILNRT_VECTOR_BYTES == 64
  const auto down = bits_as<__m512i>(bits + 0x7fff);
  const __mmask16 is_odd = _mm512_test_epi32_mask(bits_as<__m512i>(x), _mm512_set1_epi32(0x10000));
  const __m512i sum = _mm512_mask_add_epi32(down, is_odd, down, _mm512_set1_epi32(1));
  return bits_as<Floats>(_mm512_mask_and_epi32(_mm512_set1_epi32(0x7fc00000), _mm512_cmpord_ps_mask(x, x),
                                               sum, _mm512_set1_epi32(-0x10000)));
#else
  return bits_as<Floats>(x != x ? splat<Words>(0x7fc00000)
                                : (bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000);
#endif
};
KILNRT_INLINE Halves high_halves(Floats x) {
#if KILNRT_VECTOR_BYTES == 64
  const auto places = bits_as<__m512i>(lane_numbers(lane_list<lanes>) * 0x40004 + 0x30001);
  const __m512i picked = _mm512_maskz_permutexvar_epi16(-1, places, bits_as<__m512i>(x));
  return load<Halves>(&picked);
#elif KILNRT_VECTOR_BYTES == 32
  const auto words = bits_as<__m256i>(bits_as<Words>(x) >> 16);
  return bits_as<Halves>(_mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
#else
  return convert_to<uint16_t>(bits_as<Words>(x) >> 16);
#endif
}
constexpr auto to_bf16 = [](Floats x) { return high_halves(round_to_bf16(x)); };

#if KILNRT_VECTOR_BYTES == 64
constexpr auto from_f16 = [](Halves x) -> Floats { return _mm512_maskz_cvtph_ps(-1, bits_as<__m256i>(x)); };
constexpr auto to_f16 = [](Floats x) { return bits_as<Halves>(_mm512_maskz_cvtps_ph(-1, x, 0)); };
#elif KILNRT_VECTOR_BYTES == 32
constexpr auto from_f16 = [](Halves x) -> Floats { return _mm256_cvtph_ps(bits_as<__m128i>(x)); };
constexpr auto to_f16 = [](Floats x) { return bits_as<Halves>(_mm256_cvtps_ph(x, 0)); };
#else
constexpr auto from_f16 = [](Halves x) {
  return Floats{f16_to_float(x[0]), f16_to_float(x[1]), f16_to_float(x[2]), f16_to_float(x[3])};
};
constexpr auto to_f16 = [](Floats x) {
  return Halves{float_to_f16(x[0]), float_to_f16(x[1]), float_to_f16(x[2]), float_to_f16(x[3])};
};
#endif

// Up to `count` elements, as float32, or as the bits of int32.
template <DType Type>
KILNRT_INLINE Floats load_wide(const void* from, int64_t count = lanes) {
  if constexpr (Type == DType::bf16) {
    return from_bf16(load_up_to<Halves>(from, count));
  } else if constexpr (Type == DType::f16) {
    return from_f16(load_up_to<Halves>(from, count));
  } else if constexpr (Type == DType::i8) {
    return bits_as<Floats>(extended(load_up_to<Vector<int8_t, lanes>>(from, count)));
  } else if constexpr (Type == DType::u8) {
    return bits_as<Floats>(extended(load_up_to<Vector<uint8_t, lanes>>(from, count)));
  } else {
    return load_up_to<Floats>(from, count);
  }
}

// The reverse, for values that fit.
template <DType Type>
KILNRT_INLINE void store_narrow(void* to, Floats value, int64_t count) {
  if constexpr (Type == DType::bf16) {
    store_up_to(to, high_halves(value), count);
  } else if constexpr (Type == DType::f16) {
    store_up_to(to, to_f16(value), count);
  } else if constexpr (Type == DType::i8 || Type == DType::u8) {
    store_up_to(to, low_bytes(bits_as<Ints>(value)), count);
  } else {
    store_up_to(to, value, count);
  }
}

template <DType Type>
constexpr int64_t bytes_in = dtype_facts[static_cast<int>(Type)].size;

KILNRT_INLINE Floats as_floats(Floats integers) { return convert_to<float>(bits_as<Ints>(integers)); }

}  // namespace kilnrt::cpu::KILNRT_ISA
