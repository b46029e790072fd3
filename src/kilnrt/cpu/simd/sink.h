#pragma once

#include "kilnrt/cpu/simd/vector.h"

namespace kilnrt::cpu::KILNRT_ISA {

// Finishes and stores the first `count` lanes of `sums`, or all of them.
KILNRT_INLINE void drain(const Sink& sink, int64_t row, int64_t column, Floats sums, int64_t count) {
  float* c = sink.c + row * sink.pitch + column;
  if (sink.accumulates) sums += load_up_to<Floats>(c, count);
  if (sink.bias) sums += load_up_to<Floats>(sink.bias + column, count);
  if (sink.scale) sums *= load_up_to<Floats>(sink.scale + column, count);
  if (sink.shift) sums += load_up_to<Floats>(sink.shift + column, count);
  if (sink.addend) sums += load_up_to<Floats>(sink.addend + row * sink.addend_pitch + column, count);
  if (sink.clamps) sums = no_more_than(sink.high, no_less_than(sink.low, sums));
  store_up_to(c, sums, count);
}

// `drain` for a grid of vectors, the last of each row with `last` lanes. It tests each option once.
template <int Rows, int Vectors>
KILNRT_INLINE void drain_all(const Sink& sink, int64_t row, int64_t column, Floats (&sums)[Rows][Vectors],
                             int64_t last) {
  const auto each = [&](auto visit) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
      for (int64_t j = 0; j < Vectors; ++j) visit(sums[i][j], i, j * lanes, j == Vectors - 1 ? last : lanes);
    }
  };
  const auto add_rows = [&](const float* from, int64_t pitch) __attribute__((always_inline)) {
    each([&](Floats& sum, int64_t i, int64_t j, int64_t count)
             __attribute__((always_inline)) { sum += load_up_to<Floats>(from + i * pitch + j, count); });
  };
  const int64_t pitch = sink.pitch;
  float* c = sink.c + row * pitch + column;
  if (sink.accumulates) add_rows(c, pitch);
  if (sink.bias) add_rows(sink.bias + column, 0);
  if (sink.scale) {
    each([&](Floats& sum, int64_t /*i*/, int64_t j, int64_t count)
             __attribute__((always_inline)) { sum *= load_up_to<Floats>(sink.scale + column + j, count); });
  }
  if (sink.shift) add_rows(sink.shift + column, 0);
  if (sink.addend) add_rows(sink.addend + row * sink.addend_pitch + column, sink.addend_pitch);
  if (sink.clamps) {
    each([&](Floats& sum, auto...)
             __attribute__((always_inline)) { sum = no_more_than(sink.high, no_less_than(sink.low, sum)); });
  }
  each([&](Floats& sum, int64_t i, int64_t j, int64_t count)
           __attribute__((always_inline)) { store_up_to(c + i * pitch + j, sum, count); });
}

// `drain_all` for a column of vectors, of which only the first `rows` are stored.
template <int Rows>
KILNRT_INLINE void drain_up_to(const Sink& sink, int64_t row, int64_t column, Floats (&sums)[Rows][1],
                               int64_t rows, int64_t count) {
  if (rows >= Rows) return drain_all(sink, row, column, sums, count);
#pragma GCC unroll 8
  for (int i = 0; i < Rows - 1; ++i) {
    if (i < rows) drain(sink, row + i, column, sums[i][0], count);
  }
}

}  // namespace kilnrt::cpu::KILNRT_ISA
