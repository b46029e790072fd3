// Products of bfloat16 and of int8, by AMX, by AVX-512's dot products, or by multiplying 16-bit integers.
#include "kilnrt/cpu/simd/types.h"

namespace kilnrt::cpu::KILNRT_ISA {
namespace {

using Bytes = Vector<uint8_t>;
using Shorts = Vector<int16_t>;

constexpr int64_t line = 64;
KILNRT_INLINE int64_t whole_lines(int64_t bytes) { return (bytes + line - 1) / line * line; }

// Rows end in zeros, up to a whole line. `finish` gets each, and its length in bytes. The bits of `Flip` are
// flipped in every byte.
template <auto finish, uint8_t Flip = 0>
void gather(const RowRuns& given) {
  static_assert(Flip == 0 || vector_bytes == 64);
  const RowRuns runs = given;
  const int64_t run = runs.length * runs.size, padded = whole_lines(run * runs.tap_count);
  for (int64_t row = 0; row < runs.rows; ++row) {
    const char* start = runs.from + (runs.row_offsets ? runs.row_offsets[row] : row * runs.pitch) * runs.size;
    char* const first = runs.to + row * runs.to_pitch;
    for (int64_t at = padded - line; at >= 0 && at < padded; at += vector_bytes)
      store(first + at, splat<Bytes>(Flip));
    char* to = first;
    for (int64_t tap = 0; tap < runs.tap_count; ++tap, to += run) {
      const char* from = start + runs.taps[tap] * runs.size;
      int64_t at = 0;
      for (; at + vector_bytes <= run; at += vector_bytes) store(to + at, load<Bytes>(from + at) ^ Flip);
      if (at == run) continue;
      if (vector_bytes == 64) {
        store_first(to + at, load_first<Bytes>(from + at, run - at) ^ Flip, run - at);
      } else {
        __builtin_memcpy(to + at, from + at, run - at);
      }
    }
    finish(first, padded);
  }
}

constexpr auto as_it_is = [](char* /*row*/, int64_t /*size*/) {};

// Spreads the prefetches of a block evenly over its steps.
struct Prefetch {
  KILNRT_INLINE Prefetch(const NarrowBlock& block, int64_t steps)
      : at(block.upcoming), step((block.upcoming_size + steps - 1) / (steps > 0 ? steps : 1)) {}

  KILNRT_INLINE void advance() {
    for (int64_t i = 0; i < step; i += line) __builtin_prefetch(at + i, 0, 2);
    at += step;
  }

  const char* at;
  int64_t step;
};

// --- In vector registers. A method multiplies a unit of `a` by a vector of units, in one pass or two.

// There is no instruction for int8 that cannot saturate, so even and odd bytes are widened apart.
struct ByShorts {
  static constexpr int passes = 2;
  static constexpr bool is_biased = false;

  static KILNRT_INLINE Ints prepare(Ints units, int pass) {
    const auto shorts = bits_as<Shorts>(units);
    return bits_as<Ints>((pass == 0 ? shorts << 8 : shorts) >> 8);
  }
  static KILNRT_INLINE Ints step(Ints sum, Ints a, Ints b) {
#if KILNRT_VECTOR_BYTES == 64
    sum += bits_as<Ints>(_mm512_madd_epi16(bits_as<__m512i>(a), bits_as<__m512i>(b)));
#elif KILNRT_VECTOR_BYTES == 32
    sum += bits_as<Ints>(_mm256_madd_epi16(bits_as<__m256i>(a), bits_as<__m256i>(b)));
#elif defined(__x86_64__)
    sum += bits_as<Ints>(_mm_madd_epi16(bits_as<__m128i>(a), bits_as<__m128i>(b)));
#else
    sum += (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
#ifdef __x86_64__
    asm("" : "+v"(sum));  // or GCC would regroup the sums, and run out of registers
#endif
    return sum;
  }
  // The odd bytes follow the even ones.
  static KILNRT_INLINE void finish(char* row, int64_t size) {
    for (int64_t at = 0; at < size; at += vector_bytes) {
      const auto units = load<Ints>(row + at);
      store(row + at, prepare(units, 0));
      store(row + size + at, prepare(units, 1));
    }
  }
};

#if KILNRT_VECTOR_BYTES == 64
// VNNI wants one operand unsigned, so `a` is 128 more than it should be.
struct ByBytes {
  static constexpr int passes = 1;
  static constexpr bool is_biased = true;

  static KILNRT_INLINE Ints prepare(Ints units, int /*pass*/) { return units; }
  static KILNRT_INLINE Ints step(Ints sum, Ints a, Ints b) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // GCC's own copies each sum twice
    return sum;
  }
  static constexpr auto finish = as_it_is;
};

struct ByPairs {
  static constexpr int passes = 1;
  static constexpr bool is_biased = false;

  static KILNRT_INLINE Ints prepare(Ints units, int /*pass*/) { return units; }
  static KILNRT_INLINE Ints step(Ints sum, Ints a, Ints b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
  static constexpr auto finish = as_it_is;
};
#endif

template <typename Method, int Rows, int Vectors>
void multiply_strip(const NarrowBlock& block, int64_t first, Prefetch& prefetch) {
  Ints sums[Rows][Vectors];
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
    for (int64_t j = 0; j < Vectors; ++j)
      sums[i][j] = Method::is_biased ? load<Ints>(block.notes + j * vector_bytes) : Ints{};
  }
  const int64_t pitch = block.a_pitch, advance = smaller(prefetch.step, line);
  const char* upcoming = prefetch.at;
#pragma GCC unroll 2
  for (int pass = 0; pass < Method::passes; ++pass) {
    const char* a = block.a + first * pitch + pass * whole_lines(block.depth * 4);
    const char* b = block.b;
    for (const char* end = a + block.depth * 4; a < end; a += 4, b += int64_t{Vectors} * vector_bytes) {
      Ints weights[Vectors];
#pragma GCC unroll 4
      for (int64_t j = 0; j < Vectors; ++j)
        weights[j] = Method::prepare(load<Ints>(b + j * vector_bytes), pass);
      __builtin_prefetch(upcoming, 0, 2);
      upcoming += advance;
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) {
        const auto unit = splat<Ints>(load<int32_t>(a + i * pitch));
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j) sums[i][j] = Method::step(sums[i][j], unit, weights[j]);
      }
    }
  }
  prefetch.at = upcoming;
  char* out = static_cast<char*>(block.sums) + first * block.sum_pitch;
  const int64_t out_pitch = block.sum_pitch;
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
    for (int64_t j = 0; j < Vectors; ++j) store(out + i * out_pitch + j * vector_bytes, sums[i][j]);
  }
}

template <typename Method, int Vectors, int... I>
auto find_strip(int64_t rows, std::integer_sequence<int, I...>) {
  static constexpr void (*strips[])(const NarrowBlock&, int64_t,
                                    Prefetch&) = {multiply_strip<Method, I + 1, Vectors>...};
  return strips[rows - 1];
}

// Sums start from minus what a row of zeros would give.
template <typename Method, int Vectors>
void note_bias(const NarrowBlock& block) {
  Ints totals[Vectors] = {};
  for (int64_t k = 0; k < block.depth; ++k) {
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j)
      totals[j] = Method::step(totals[j], bits_as<Ints>(splat<Bytes>(0x80)),
                               load<Ints>(block.b + (k * Vectors + j) * vector_bytes));
  }
#pragma GCC unroll 4
  for (int64_t j = 0; j < Vectors; ++j) store(block.notes + j * vector_bytes, -totals[j]);
}

template <typename Method, int Vectors = panel_vectors>
void multiply_in_registers(const NarrowBlock& block) {
  if constexpr (Vectors > 1) {
    if (block.columns <= int64_t{Vectors - 1} * lanes)
      return multiply_in_registers<Method, Vectors - 1>(block);
  }
  if (Method::is_biased && block.is_new) note_bias<Method, Vectors>(block);
  const int64_t strips = (block.rows + strip_rows - 1) / strip_rows;
  Prefetch prefetch(block, strips * block.depth * Method::passes);
  for (int64_t strip = 0; strip < strips; ++strip) {
    const int64_t first = block.rows * strip / strips, rows = block.rows * (strip + 1) / strips - first;
    find_strip<Method, Vectors>(rows, lane_list<strip_rows>)(block, first, prefetch);
  }
}

template <typename Method>
constexpr NarrowKernel in_registers = {4 * strip_rows,
                                       Method::passes,
                                       2 * lanes / (Method::passes * Method::passes),
                                       gather<Method::finish, Method::is_biased ? 0x80 : 0>,
                                       multiply_in_registers<Method>,
                                       nullptr,
                                       nullptr};

#if KILNRT_VECTOR_BYTES == 64
// --- AMX. Tiles 0 to 3 hold sums, 4 and 5 rows of `a`, and 6 and 7 columns of `b`. All are 16 rows of a
// line.

constexpr int64_t side = 16;

void configure_tiles() {
  struct alignas(64) Configuration {
    uint8_t palette, reserved[15];
    uint16_t bytes[16];
    uint8_t rows[16];
  };
  static constexpr Configuration all = {
      1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  asm volatile("ldtilecfg %0" ::"m"(all));
}

void release_tiles() { asm volatile("tilerelease"); }

// GCC's intrinsics do not say that they touch memory.
template <int Tile>
KILNRT_INLINE void load_tile(const char* from, int64_t pitch) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(pitch), "i"(Tile) : "memory");
}

template <int Tile>
KILNRT_INLINE void store_tile(char* to, int64_t pitch) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(pitch), "i"(Tile) : "memory");
}

template <DType Type, int Row, int Column>
KILNRT_INLINE void multiply_tile() {
  if constexpr (Type == DType::bf16) {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(2 * Row + Column), "i"(4 + Row),
                 "i"(6 + Column));
  } else {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(2 * Row + Column), "i"(4 + Row),
                 "i"(6 + Column));
  }
}

template <DType Type, bool Tall, bool Wide>
void multiply_square(const NarrowBlock& block, int64_t column, int64_t b_pitch, Prefetch& given) {
  Prefetch prefetch = given;
  const int64_t a_pitch = block.a_pitch, depth = block.depth;
  const char *a = block.a, *b = block.b + column * 4, *tail = block.notes + column * 4;
  asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
  for (int64_t k = 0; k < depth; k += side, a += line, b += side * b_pitch) {
    if (k + side > depth) b = tail;
    load_tile<4>(a, a_pitch);
    load_tile<6>(b, b_pitch);
    multiply_tile<Type, 0, 0>();
    if (Wide) load_tile<7>(b + line, b_pitch);
    if (Wide) multiply_tile<Type, 0, 1>();
    if (Tall) load_tile<5>(a + side * a_pitch, a_pitch);
    if (Tall) multiply_tile<Type, 1, 0>();
    if (Tall && Wide) multiply_tile<Type, 1, 1>();
    prefetch.advance();
  }
  given = prefetch;
  char* sums = static_cast<char*>(block.sums) + column * 4;
  const int64_t pitch = block.sum_pitch;
  store_tile<0>(sums, pitch);
  if (Wide) store_tile<1>(sums + line, pitch);
  if (Tall) store_tile<2>(sums + side * pitch, pitch);
  if (Tall && Wide) store_tile<3>(sums + side * pitch + line, pitch);
}

template <DType Type>
void multiply_tiles(const NarrowBlock& block) {
  const int64_t b_pitch = whole_lines(block.columns * 4), whole = block.depth / side * side;
  // The panel's last rows are made up to a tile with zeros.
  for (int64_t at = 0; block.is_new && whole < block.depth && at < side * b_pitch; at += line) {
    store(block.notes + at,
          at < (block.depth - whole) * b_pitch ? load<Bytes>(block.b + whole * b_pitch + at) : Bytes{});
  }
  Prefetch prefetch(block, (block.columns + 2 * side - 1) / (2 * side) * ((block.depth + side - 1) / side));
  for (int64_t column = 0; column < block.columns; column += 2 * side) {
    const bool is_wide = column + side < block.columns;
    const auto square =
        block.rows > side
            ? (is_wide ? multiply_square<Type, true, true> : multiply_square<Type, true, false>)
            : (is_wide ? multiply_square<Type, false, true> : multiply_square<Type, false, false>);
    square(block, column, b_pitch, prefetch);
  }
}

template <DType Type>
constexpr NarrowKernel in_tiles = {
    2 * side, 1, 160, gather<as_it_is>, multiply_tiles<Type>, configure_tiles, release_tiles};
#endif

}  // namespace

const NarrowKernel* find_narrow_kernel(DType dtype, [[maybe_unused]] Extension extension) {
  const bool is_int8 = dtype == DType::i8;
#if KILNRT_VECTOR_BYTES == 64
  if (extension == Extension::amx) return is_int8 ? &in_tiles<DType::i8> : &in_tiles<DType::bf16>;
  if (extension == Extension::dot_products) return is_int8 ? &in_registers<ByBytes> : &in_registers<ByPairs>;
#endif
  return is_int8 ? &in_registers<ByShorts> : nullptr;
}

void pair_rows(const float* from, int64_t rows, int64_t width, void* to) {
  for (int64_t row = 0; row < rows; row += 2) {
    for (int64_t column = 0; column < width; column += lanes) {
      const auto first = load<Floats>(from + row * width + column);
      const auto second = row + 1 < rows ? load<Floats>(from + (row + 1) * width + column) : Floats{};
#if KILNRT_VECTOR_BYTES == 64
      const auto places = bits_as<__m512i>(lane_numbers(lane_list<lanes>) * 0x10001 + 0x100000);
      const __m512i pairs =
          _mm512_maskz_permutexvar_epi16(-1, places, bits_as<__m512i>(_mm512_cvtne2ps_pbh(second, first)));
#else
      const Words pairs = bits_as<Words>(round_to_bf16(first)) >> 16 | bits_as<Words>(round_to_bf16(second));
#endif
      store(static_cast<float*>(to) + row / 2 * width + column, pairs);
    }
  }
}

}  // namespace kilnrt::cpu::KILNRT_ISA
