// A few queries against keys and values that are read where they lie.
#include "kilnrt/cpu/simd/types.h"

namespace kilnrt::cpu::KILNRT_ISA {
namespace {

KILNRT_INLINE void prefetch_after(const KeyRows& keys, int64_t key, int64_t size) {
  for (int64_t at = 0; at < size; at += 64) __builtin_prefetch(keys.rows[key + keys_ahead] + at);
}

// Runs of lanes / Count lanes, each of which adds up to one key's score.
template <DType Type, int Count>
KILNRT_INLINE Floats dot_products(const char* const* keys, const float* query, int64_t depth) {
  if constexpr (Count == 1) {
    Floats sum = {};
    for (int64_t k = 0; k < depth; k += lanes) {
      sum = multiply_add(load_up_to<Floats>(query + k, depth - k),
                         load_wide<Type>(*keys + k * bytes_in<Type>, depth - k), sum);
    }
    return sum;
  } else {
    const Floats a = dot_products<Type, Count / 2>(keys, query, depth),
                 b = dot_products<Type, Count / 2>(keys + Count / 2, query, depth);
    return pick<0, 2>(a, b, lane_list<lanes>) + pick<1, 2>(a, b, lane_list<lanes>);
  }
}

template <DType Type>
void score(const KeyRows& keys, const float* queries, int64_t pitch, int64_t count, float* scores) {
  for (int64_t key = 0; key < keys.count; key += lanes) {
    for (int64_t i = 0; i < lanes; ++i) prefetch_after(keys, key + i, keys.depth * bytes_in<Type>);
    for (int64_t row = 0; row < count; ++row) {
      store(scores + row * keys_at_once + key,
            dot_products<Type, lanes>(keys.rows + key, queries + row * pitch, keys.depth));
    }
  }
}

// For a panel's worth of columns.
template <DType Type, int Rows>
void weigh_strip(const KeyRows& values, const float* weights, int64_t column, bool is_first, float* out,
                 int64_t pitch) {
  Floats sums[Rows][panel_vectors] = {};
  const int64_t left = values.depth - column;
  for (int64_t key = 0; key < values.count; ++key) {
    if (is_first) prefetch_after(values, key, values.depth * bytes_in<Type>);
#pragma GCC unroll 4
    for (int64_t j = 0; j < panel_vectors; ++j) {
      if (j * lanes >= left) continue;
      const Floats value =
          load_wide<Type>(values.rows[key] + (column + j * lanes) * bytes_in<Type>, left - j * lanes);
#pragma GCC unroll 4
      for (int i = 0; i < Rows; ++i)
        sums[i][j] = multiply_add(splat<Floats>(weights[i * keys_at_once + key]), value, sums[i][j]);
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
    for (int64_t j = 0; j < panel_vectors; ++j) {
      if (j * lanes < left) store_up_to(out + i * pitch + column + j * lanes, sums[i][j], left - j * lanes);
    }
  }
}

template <DType Type>
void weigh(const KeyRows& values, const float* weights, int64_t count, float* out, int64_t pitch) {
  static constexpr decltype(&weigh_strip<Type, 1>) strips[] = {weigh_strip<Type, 1>, weigh_strip<Type, 2>,
                                                               weigh_strip<Type, 3>, weigh_strip<Type, 4>};
  for (int64_t row = 0; row < count; row += 4) {
    for (int64_t column = 0; column < values.depth; column += int64_t{panel_vectors} * lanes) {
      strips[smaller(count - row, 4) - 1](values, weights + row * keys_at_once, column, row + column == 0,
                                          out + row * pitch, pitch);
    }
  }
}

template <DType Type>
constexpr KeyKernel key_kernel = {score<Type>, weigh<Type>};

}  // namespace

KeyKernel find_key_kernel(DType dtype) {
  if (dtype == DType::f32) return key_kernel<DType::f32>;
  return dtype == DType::f16 ? key_kernel<DType::f16> : key_kernel<DType::bf16>;
}

}  // namespace kilnrt::cpu::KILNRT_ISA
