// Narrow weights as float32: a part of a panel at a time, or in registers for a few rows.
#include "kilnrt/cpu/simd/sink.h"
#include "kilnrt/cpu/simd/types.h"

namespace kilnrt::cpu::KILNRT_ISA {
namespace {

enum class Scaling : uint8_t { plain, with_zero, with_offset };

// The weights in one stored element.
template <DType Type>
constexpr int together = Type == DType::u8 ? 2 : 1;

// A nibble is read where it lies, as the units of a power of two. That spares a shift and a conversion.
template <DType Type>
constexpr float excess[2] = {};
template <>
constexpr float excess<DType::u8>[2] = {0x1p23F + 8, 0x1p19F + 8};

// A weight's q, plus its `excess`. Both float8 types are the upper bits of a float16, but e4m3 has another
// bias and another NaN.
template <DType Type>
KILNRT_INLINE Floats stored(const char* from, int which) {
  if constexpr (Type == DType::u8) {
    const Ints bytes = bits_as<Ints>(load_wide<Type>(from)) | 0x4b000000;
    return bits_as<Floats>(bytes & (which == 0 ? 0x4b00000f : 0x490000f0));
  } else if constexpr (Type == DType::i8) {
    return as_floats(load_wide<Type>(from));
  } else if constexpr (bytes_in<Type> == 1) {
    const auto bytes = load<Vector<int8_t, lanes>>(from);
#if KILNRT_VECTOR_BYTES == 64
    const auto bits = bits_as<Halves>(_mm256_cvtepi8_epi16(bits_as<__m128i>(bytes)));
#elif KILNRT_VECTOR_BYTES == 32
    const auto bits =
        bits_as<Halves>(_mm_cvtepi8_epi16(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(&bytes))));
#else
    const auto bits = convert_to<uint16_t>(bytes);
#endif
    if (Type == DType::f8e5m2) return from_f16(bits << 8);
    // Only NaN carries into the exponent's top bit.
    const Halves moved = bits << 7 & 0xbf80;
    return from_f16(moved | ((moved + 0x80) & 0x4000)) * 256;
  } else {
    return load_wide<Type>(from);
  }
}

// For one vector of columns, in one group.
template <DType Type, Scaling How>
struct Decoder {
  KILNRT_INLINE void start(const NarrowWeights& weights, int64_t group, int64_t column) {
    if (bytes_in<Type> == 2) return;
    const int64_t count = weights.columns - column, at = group * weights.pitch + column;
    const int64_t ahead = at + 4 * weights.pitch;
    const auto parameter = [&](const char* from) __attribute__((always_inline)) {
      const int64_t size = weights.scale_type == DType::f32 ? 4 : 2;
      __builtin_prefetch(from + ahead * size);
      from += at * size;
      if (weights.scale_type == DType::bf16) return load_wide<DType::bf16>(from, count);
      return size == 2 ? load_wide<DType::f16>(from, count) : load_wide<DType::f32>(from, count);
    };
    if (weights.scale) scale = parameter(weights.scale);
    if (How == Scaling::with_offset) offset = parameter(weights.offset);
    if (How != Scaling::with_zero) return;
    __builtin_prefetch(weights.zero + ahead);
    const Floats zero = as_floats(load_wide<DType::i8>(weights.zero + at, count));
    zeros[0] = zero + excess<Type>[0];
    zeros[1] = zero + excess<Type>[1];
  }

  // Unless it `is_scaled`, the weight or a sum of such has yet to be multiplied by the scale.
  static constexpr bool is_scaled = How == Scaling::with_offset || bytes_in<Type> == 2;
  KILNRT_INLINE Floats operator()(const char* from, int which) const {
    Floats q = stored<Type>(from, which);
    if (How == Scaling::with_zero) return q - zeros[which];
    if (Type == DType::u8) q -= excess<Type>[which];
    return How == Scaling::with_offset ? multiply_add(q, scale, offset) : q;
  }
  KILNRT_INLINE Floats scaled(Floats x) const { return is_scaled ? x : x * scale; }

  Floats scale = splat<Floats>(1), offset = {}, zeros[2] = {};
};

// Calls visit(group, begin, end) for runs of up to `most` of the part's rows.
KILNRT_INLINE void each_run(const NarrowWeights& weights, int64_t most, const auto& visit) {
  for (int64_t begin = 0, group = weights.first / weights.group; begin < weights.depth;) {
    const int64_t limit = (group + 1) * weights.group - weights.first;
    const int64_t end = smaller(smaller(limit, begin + most), weights.depth);
    visit(group, begin, end);
    group += end == limit;
    begin = end;
  }
}

template <DType Type, Scaling How>
void widen(const NarrowWeights& given, float* to) {
  const NarrowWeights weights = given;
  const int64_t width = (weights.columns + lanes - 1) / lanes * lanes, pitch = width * bytes_in<Type>;
  each_run(weights, 32, [&](int64_t group, int64_t begin, int64_t end) __attribute__((always_inline)) {
    for (int64_t column = 0; column < width; column += lanes) {
      Decoder<Type, How> decode;
      decode.start(weights, group, column);
      const char* from = weights.data + begin / together<Type> * pitch + column * bytes_in<Type>;
#pragma GCC unroll 2
      for (int64_t k = begin; k < end; k += together<Type>, from += pitch) {
        __builtin_prefetch(from + 32 * pitch);
        store(to + k * width + column, decode.scaled(decode(from, 0)));
        if (together<Type> == 2) store(to + (k + 1) * width + column, decode.scaled(decode(from, 1)));
      }
    }
  });
}

template <DType Type, Scaling How, int Rows>
void multiply_rows(const Block& block, int64_t first, const NarrowWeights& weights) {
  constexpr int64_t pitch = int64_t{panel_vectors} * lanes * bytes_in<Type>;
  // Alternate weights go to different sums, if there would be too few to hide an addition's latency.
  constexpr int sets = Rows * panel_vectors < 8 ? 2 : 1;
  Floats totals[Rows][panel_vectors] = {};
  const float* rows[Rows];
#pragma GCC unroll 4
  for (int i = 0; i < Rows; ++i)
    rows[i] = block.a + (block.row_offsets ? block.row_offsets[first + i] : (first + i) * block.a_pitch);

  each_run(
      weights, weights.depth, [&](int64_t group, int64_t begin, int64_t end) __attribute__((always_inline)) {
        Floats sums[sets][Rows][panel_vectors] = {};
        Decoder<Type, How> decoders[panel_vectors];
#pragma GCC unroll 4
        for (int64_t j = 0; j < panel_vectors; ++j) decoders[j].start(weights, group, j * lanes);
        const auto add = [&](int64_t k, const char* from, int which, int set) __attribute__((always_inline)) {
#pragma GCC unroll 4
          for (int64_t j = 0; j < panel_vectors; ++j) {
            const Floats weight = decoders[j](from + j * lanes * bytes_in<Type>, which);
#pragma GCC unroll 4
            for (int i = 0; i < Rows; ++i)
              sums[set][i][j] = multiply_add(splat<Floats>(rows[i][k]), weight, sums[set][i][j]);
          }
        };
        constexpr int64_t step = 2 / together<Type> * pitch;
        const char* from = weights.data + begin / together<Type> * pitch;
        int64_t k = begin;
        for (; k + 2 <= end; k += 2, from += step) {
#pragma GCC unroll 4
          for (int64_t at = 0; at < step; at += 64) __builtin_prefetch(from + at + 3072, 0, 2);
          add(k, from, 0, 0);
          add(k + 1, from + step - pitch, together<Type> - 1, sets - 1);
        }
        if (k < end) add(k, from, 0, 0);
#pragma GCC unroll 4
        for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
          for (int j = 0; j < panel_vectors; ++j)
            totals[i][j] +=
                decoders[j].scaled(sets > 1 ? sums[0][i][j] + sums[sets - 1][i][j] : sums[0][i][j]);
        }
      });
  drain_all(block.sink, first, 0, totals, lanes);
}

// Calls `run` with the weights' type and scaling as template arguments.
void by_format(const NarrowWeights& weights, const auto& run) {
  const auto scaled = [&]<DType Type>() {
    if constexpr (Type == DType::i8 || Type == DType::u8) {
      if (weights.zero) return run.template operator()<Type, Scaling::with_zero>();
    }
    if (weights.offset) return run.template operator()<Type, Scaling::with_offset>();
    run.template operator()<Type, Scaling::plain>();
  };
  switch (weights.dtype) {
    case DType::bf16:
      return run.template operator()<DType::bf16, Scaling::plain>();
    case DType::f16:
      return run.template operator()<DType::f16, Scaling::plain>();
    case DType::i8:
      return scaled.template operator()<DType::i8>();
    case DType::u8:
      return scaled.template operator()<DType::u8>();
    case DType::f8e4m3:
      return scaled.template operator()<DType::f8e4m3>();
    default:
      return scaled.template operator()<DType::f8e5m2>();
  }
}

}  // namespace

void widen_weights(const NarrowWeights& weights, float* to) {
  by_format(weights, [&]<DType Type, Scaling How>() { widen<Type, How>(weights, to); });
}

void multiply_few(const Block& block, const NarrowWeights& weights) {
  by_format(weights, [&]<DType Type, Scaling How>() {
    static constexpr decltype(&multiply_rows<Type, How, 1>) by_rows[] = {
        multiply_rows<Type, How, 1>, multiply_rows<Type, How, 2>, multiply_rows<Type, How, 3>,
        multiply_rows<Type, How, 4>};
    for (int64_t first = 0; first < block.rows; first += 4)
      by_rows[smaller(block.rows - first, 4) - 1](block, first, weights);
  });
}

}  // namespace kilnrt::cpu::KILNRT_ISA
