// Portable vectors, as wide as the instruction set that this file is compiled for.
//
// Code in this folder must not leave a copy of a library's inline function behind, because the linker
// could hand that copy to callers on any processor. So it keeps to builtins and its own namespace.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "kilnrt/cpu/simd/primitives.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#ifndef KILNRT_ISA
#define KILNRT_ISA baseline
#endif

#define KILNRT_INLINE inline __attribute__((always_inline))

namespace kilnrt::cpu::KILNRT_ISA {

#if defined(__AVX512BW__)
#define KILNRT_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define KILNRT_VECTOR_BYTES 32
#else
#define KILNRT_VECTOR_BYTES 16
#endif

#if defined(__AVX512BW__) || defined(__aarch64__)
constexpr int vector_registers = 32;
#else
constexpr int vector_registers = 16;
#endif

constexpr int vector_bytes = KILNRT_VECTOR_BYTES;
constexpr int lanes = vector_bytes / 4;
// A strip of sums, one row of a panel and a broadcast fill the registers.
constexpr int strip_rows = 6;
constexpr int panel_vectors = vector_registers / 8;

template <typename T, int Count>
struct VectorOf {
  typedef T type __attribute__((vector_size(Count * sizeof(T))));  // NOLINT(modernize-use-using)
};

template <typename T, int Count = vector_bytes / sizeof(T)>
using Vector = typename VectorOf<T, Count>::type;

using Floats = Vector<float>;
using Ints = Vector<int32_t>;

template <typename V>
using ElementOf = std::remove_cvref_t<decltype(V{}[0])>;
template <typename V>
constexpr int lanes_of = sizeof(V) / sizeof(ElementOf<V>);

template <typename To, typename From>
KILNRT_INLINE To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

template <typename T, typename V>
KILNRT_INLINE auto convert_to(V value) {
  return __builtin_convertvector(value, Vector<T, lanes_of<V>>);
}

// Subtracting zero, unlike adding it, keeps the sign of -0.0.
template <typename V>
KILNRT_INLINE V splat(ElementOf<V> value) {
  return value - V{};
}

KILNRT_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

template <typename V>
KILNRT_INLINE V load(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof(V));
  return value;
}

template <typename V>
KILNRT_INLINE void store(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof(V));
}

#if KILNRT_VECTOR_BYTES == 32
KILNRT_INLINE __m256i first_words(int64_t count) {
  return bits_as<__m256i>(Ints{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<int32_t>(count));
}
#endif

// The first `count` lanes, and zeros after them. No memory beyond them is touched.
template <typename V>
KILNRT_INLINE V load_first(const void* from, int64_t count) {
  const int64_t size = count * sizeof(ElementOf<V>);
#if KILNRT_VECTOR_BYTES == 64
  const __m512i whole = _mm512_maskz_loadu_epi8(_bzhi_u64(~0ULL, size), from);
  return load<V>(&whole);
#else
#if KILNRT_VECTOR_BYTES == 32
  if constexpr (sizeof(ElementOf<V>) >= 4) {
    const __m256i whole = _mm256_maskload_epi32(static_cast<const int*>(from), first_words(size / 4));
    return load<V>(&whole);
  }
#endif
  V value = {};
  __builtin_memcpy(&value, from, size);
  return value;
#endif
}

template <typename V>
KILNRT_INLINE void store_first(void* to, V value, int64_t count) {
  const int64_t size = count * sizeof(ElementOf<V>);
#if KILNRT_VECTOR_BYTES == 64
  __m512i whole = {};
  store(&whole, value);
  _mm512_mask_storeu_epi8(to, _bzhi_u64(~0ULL, size), whole);
#else
#if KILNRT_VECTOR_BYTES == 32
  if constexpr (sizeof(V) == 32 && sizeof(ElementOf<V>) >= 4) {
    _mm256_maskstore_epi32(static_cast<int*>(to), first_words(size / 4), bits_as<__m256i>(value));
    return;
  }
#endif
  __builtin_memcpy(to, &value, size);
#endif
}

template <typename V>
KILNRT_INLINE V load_up_to(const void* from, int64_t count) {
  return count >= lanes_of<V> ? load<V>(from) : load_first<V>(from, count);
}

template <typename V>
KILNRT_INLINE void store_up_to(void* to, V value, int64_t count) {
  if (count >= lanes_of<V>) return store(to, value);
  store_first(to, value, count);
}

// Where masked loads are as quick as whole ones, testing the count would only cost time.
KILNRT_INLINE Floats load_some(const float* from, int64_t count) {
  return vector_bytes == 64 ? load_first<Floats>(from, smaller(count, lanes))
                            : load_up_to<Floats>(from, count);
}

// a * b + c, fused where the processor can. The compiler is told to fuse nothing on its own.
KILNRT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if KILNRT_VECTOR_BYTES == 64
  return _mm512_fmadd_ps(a, b, c);
#elif KILNRT_VECTOR_BYTES == 32
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  Floats result;
  for (int i = 0; i < lanes; ++i) result[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return result;
#else
  return a * b + c;
#endif
}

// These keep NaN.
KILNRT_INLINE Floats no_more_than(float limit, Floats x) {
#if KILNRT_VECTOR_BYTES == 64
  return _mm512_maskz_min_ps(-1, splat<Floats>(limit), x);
#else
  return limit < x ? limit : x;
#endif
}

KILNRT_INLINE Floats no_less_than(float limit, Floats x) {
#if KILNRT_VECTOR_BYTES == 64
  return _mm512_maskz_max_ps(-1, splat<Floats>(limit), x);
#else
  return limit > x ? limit : x;
#endif
}

// NaN wins.
constexpr auto minimum = []<typename V>(V a, V b) -> V {
#if KILNRT_VECTOR_BYTES == 64
  if constexpr (std::is_same_v<V, Floats>) return _mm512_mask_min_ps(a, _mm512_cmpord_ps_mask(a, a), a, b);
#endif
  return a != a ? a : (a < b ? a : b);  // NOLINT(misc-redundant-expression)
};
constexpr auto maximum = []<typename V>(V a, V b) -> V {
#if KILNRT_VECTOR_BYTES == 64
  if constexpr (std::is_same_v<V, Floats>) return _mm512_mask_max_ps(a, _mm512_cmpord_ps_mask(a, a), a, b);
#endif
  return a != a ? a : (a > b ? a : b);  // NOLINT(misc-redundant-expression)
};
constexpr auto add = [](auto a, auto b) { return a + b; };

// Lanes `Start`, `Start + 1`, ... of `a` and `b` in turn.
template <int Start, typename V, int... I>
KILNRT_INLINE V interleave(V a, V b, std::integer_sequence<int, I...>) {
  return __builtin_shufflevector(a, b, (Start + I / 2 + I % 2 * lanes_of<V>)...);
}

// Lanes `Start`, `Start + Step`, ... of `a` followed by `b`.
template <int Start, int Step, typename V, int... I>
KILNRT_INLINE auto pick(V a, V b, std::integer_sequence<int, I...>) {
  return __builtin_shufflevector(a, b, (Start + I * Step)...);
}

template <int Count>
constexpr std::make_integer_sequence<int, Count> lane_list;

template <int... I>
KILNRT_INLINE Ints lane_numbers(std::integer_sequence<int, I...>) {
  return Ints{I...};
}

template <typename V, typename F>
KILNRT_INLINE auto fold_lanes(V value, F f) {
  constexpr int half = lanes_of<V> / 2;
  if constexpr (half == 0) {
    return value[0];
  } else {
    return fold_lanes(
        f(pick<0, 1>(value, value, lane_list<half>), pick<half, 1>(value, value, lane_list<half>)), f);
  }
}

// Three ways to read a row of a tile: its elements, its one repeated element, or whichever it has.
template <typename V>
struct Elements {
  KILNRT_INLINE Elements(const Tile& tile, int64_t row, V& /*spare*/) : start(tile.data + row * tile.pitch) {}
  KILNRT_INLINE V at(int64_t i) const { return load<V>(start + i * sizeof(ElementOf<V>)); }
  KILNRT_INLINE V last(int64_t i, int64_t count) const {
    return load_first<V>(start + i * sizeof(ElementOf<V>), count);
  }

  const char* start;
};

template <typename V>
struct Repeated {
  KILNRT_INLINE Repeated(const Tile& tile, int64_t row, V& /*spare*/)
      : value(splat<V>(load<ElementOf<V>>(tile.data + row * tile.pitch))) {}
  KILNRT_INLINE V at(int64_t /*i*/) const { return value; }
  KILNRT_INLINE V last(int64_t /*i*/, int64_t /*count*/) const { return value; }

  V value;
};

template <typename V>
struct Either {
  KILNRT_INLINE Either(const Tile& tile, int64_t row, V& spare) : start(tile.data + row * tile.pitch) {
    if (!tile.repeated) return;
    spare = Repeated<V>(tile, row, spare).value;
    start = reinterpret_cast<const char*>(&spare);
    step = 0;
  }
  KILNRT_INLINE V at(int64_t i) const { return load<V>(start + i * step); }
  KILNRT_INLINE V last(int64_t i, int64_t count) const { return load_first<V>(start + i * step, count); }

  const char* start;
  int64_t step = sizeof(ElementOf<V>);
};

template <auto F, typename Out, int Count, int Unrolled, typename... Readers>
KILNRT_INLINE void map_row(char* row, int64_t columns, const Readers&... in) {
  auto* out = reinterpret_cast<Out*>(row);
  int64_t i = 0;
  if constexpr (Unrolled > 1) {
    for (; i + int64_t{Unrolled} * Count <= columns; i += int64_t{Unrolled} * Count) {
#pragma GCC unroll 4
      for (int64_t j = 0; j < Unrolled; ++j) store(out + i + j * Count, F(in.at(i + j * Count)...));
    }
  }
  for (; i + Count <= columns; i += Count) store(out + i, F(in.at(i)...));
  if (i < columns) store_first(out + i, F(in.last(i, columns - i)...), columns - i);
}

// `call` is a copy, so that the compiler knows that no store changes it.
template <auto F, int Operands, typename Out, int Unrolled, template <typename> typename ReadFirst,
          typename First, template <typename> typename ReadRest, typename Rest>
KILNRT_INLINE void map_rows(const Call call) {
  constexpr int count = lanes_of<First>;
  First first;
  [[maybe_unused]] Rest rest[2];
  for (int64_t row = 0; row < call.rows; ++row) {
    char* out = call.out.data + row * call.out.pitch;
    const ReadFirst<First> a(call.in[0], row, first);
    if constexpr (Operands == 1) {
      map_row<F, Out, count, Unrolled>(out, call.columns, a);
    } else if constexpr (Operands == 2) {
      map_row<F, Out, count, Unrolled>(out, call.columns, a, ReadRest<Rest>(call.in[1], row, rest[0]));
    } else {
      map_row<F, Out, count, Unrolled>(out, call.columns, a, ReadRest<Rest>(call.in[1], row, rest[0]),
                                       ReadRest<Rest>(call.in[2], row, rest[1]));
    }
  }
}

// A primitive from a function of vectors. Operands after the first have type `Rest`.
template <auto F, int Operands, typename Out, typename First = Out, typename Rest = First>
void map_vectors(const Call& call) {
  constexpr int count = vector_bytes / (sizeof(Out) > sizeof(First) ? sizeof(Out) : sizeof(First));
  map_rows<F, Operands, Out, 1, Either, Vector<First, count>, Either, Vector<Rest, count>>(call);
}

// The same for functions so cheap that the loop around them matters.
template <auto F, int Operands, typename T>
void map_quickly(const Call& call) {
  using V = Vector<T>;
  if (call.in[0].repeated) return map_rows<F, Operands, T, 4, Repeated, V, Either, V>(call);
  if (Operands > 1 && call.in[1].repeated) return map_rows<F, Operands, T, 4, Elements, V, Repeated, V>(call);
  map_rows<F, Operands, T, 4, Elements, V, Elements, V>(call);
}

// A primitive from a function of single elements, for what has no vector form.
template <auto F, int Operands, typename Out, typename In = Out>
void map_elements(const Call& call) {
  for (int64_t row = 0; row < call.rows; ++row) {
    auto* out = reinterpret_cast<Out*>(call.out.data + row * call.out.pitch);
    const auto at = [&](const Tile& tile, int64_t column) {
      return reinterpret_cast<const In*>(tile.data + row * tile.pitch)[tile.repeated ? 0 : column];
    };
    for (int64_t column = 0; column < call.columns; ++column) {
      if constexpr (Operands == 1) {
        out[column] = F(at(call.in[0], column));
      } else {
        out[column] = F(at(call.in[0], column), at(call.in[1], column));
      }
    }
  }
}

// The entries of this build's table.
Primitive find_map(Fn fn, DType type);
Primitive find_math(Fn fn, DType type);
Primitive find_convert(DType from, DType to);
Primitive find_round_to(DType half);
Primitive find_copy(int size);
Primitive find_fold_rows(Fn fn, DType type);
Primitive find_fold_columns(Fn fn, DType type);
void move(int size, Grid to, Grid from, int64_t rows, int64_t columns);
Merge find_merge(Fn fn);
Gather find_gather(const Fn* fn);
void multiply(const Block& block);
void multiply_few(const Block& block, const NarrowWeights& weights);
void widen_weights(const NarrowWeights& weights, float* to);
void pair_rows(const float* from, int64_t rows, int64_t width, void* to);
const NarrowKernel* find_narrow_kernel(DType dtype, Extension extension);
LinkCode find_link(const LinkKind& kind, bool whole);
void join_links(Link* whole, int64_t count);
void run_chain(const ChainCall& call);
void sweep(const Sweep& sweep);
void sweep_groups(const Sweep& sweep, const Groups& groups, const GroupVector& vector);
void drain_rows(const float* sums, int64_t pitch, int64_t rows, int64_t columns, const Sink& sink);
void transform_filters(const float* taps, int64_t pitch, int64_t count, float* out, int64_t out_pitch);
void transform_input(const float* const* pixels, int64_t channels, float* out);
bool transform_output(const float* tiles, int64_t pitch, int half, int64_t pixels, int64_t columns,
                      const Sink& sink);
Exponentials exponentiate(float* row, int64_t count, float scale, const float* mask, const Fill* fill);
KeyKernel find_key_kernel(DType dtype);

}  // namespace kilnrt::cpu::KILNRT_ISA
