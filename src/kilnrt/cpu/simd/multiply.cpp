// The innermost loops of matrix products and convolutions.
#include "kilnrt/cpu/simd/sink.h"

namespace kilnrt::cpu::KILNRT_ISA {
namespace {

// Spreads the prefetches of the upcoming weights evenly over a block's steps.
struct Prefetch {
  const char* at;
  int64_t step;
};

template <int Rows, int Vectors>
KILNRT_INLINE void fetch(const float* from, int64_t pitch) {
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i, from += pitch) {
#pragma GCC unroll 4
    for (int j = 0; j < Vectors * vector_bytes; j += 64) __builtin_prefetch(from + j / 4, 0, 2);
  }
}

// `Rows` rows of the block from `first` on, summed in registers.
template <int Rows, int Vectors>
void multiply_strip(const Block& block, int64_t first, Prefetch& prefetch) {
  Floats sums[Rows][Vectors];
  const float* rows[Rows];
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
    rows[i] = block.a + (block.row_offsets ? block.row_offsets[first + i] : (first + i) * block.a_pitch);
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) sums[i][j] = Floats{};
  }

  const Sink& sink = block.sink;
  if (sink.addend) fetch<Rows, Vectors>(sink.addend + first * sink.addend_pitch, sink.addend_pitch);
  if (sink.destination)
    fetch<Rows, Vectors>(sink.destination + first * sink.destination_pitch, sink.destination_pitch);

  const auto* b = static_cast<const float*>(block.b);
  const char* upcoming = prefetch.at;
  const int64_t advance = prefetch.step;
  // The next strip's rows are mostly as far on as its first.
  const bool fetches_rows = block.rows_are_cold && first + Rows < block.rows;
  const int64_t ahead = !fetches_rows       ? 0
                        : block.row_offsets ? block.row_offsets[first + Rows] - block.row_offsets[first]
                                            : Rows * block.a_pitch;
  const int64_t run = fetches_rows ? 16 : block.depth;
  for (int64_t tap = 0; tap < block.tap_count; ++tap) {
    const int64_t start = block.taps ? block.taps[tap] : 0;
    for (int64_t k = start, last = start + block.depth; k < last;) {
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) __builtin_prefetch(rows[i] + ahead + k, 0, 2);
      for (const int64_t end = smaller(k + run, last); k < end; ++k, b += int64_t{Vectors} * lanes) {
        Floats weights[Vectors];
#pragma GCC unroll 4
        for (int64_t j = 0; j < Vectors; ++j) weights[j] = load<Floats>(b + j * lanes);
        __builtin_prefetch(upcoming, 0, 2);
        upcoming += advance;
#pragma GCC unroll 8
        for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
          for (int j = 0; j < Vectors; ++j)
            sums[i][j] = multiply_add(splat<Floats>(rows[i][k]), weights[j], sums[i][j]);
        }
      }
    }
  }
  prefetch.at = upcoming;

  drain_all(block.sink, first, 0, sums, block.columns - int64_t{Vectors - 1} * lanes);
}

using Strip = void (*)(const Block&, int64_t, Prefetch&);

template <int Vectors, int... I>
Strip find_strip(int64_t rows, std::integer_sequence<int, I...>) {
  static constexpr Strip strips[] = {multiply_strip<I + 1, Vectors>...};
  return strips[rows - 1];
}

template <int Vectors = panel_vectors>
void multiply_panel(const Block& block) {
  if constexpr (Vectors > 1) {
    if (block.columns <= int64_t{Vectors - 1} * lanes) return multiply_panel<Vectors - 1>(block);
  }
  const int64_t strips = (block.rows + strip_rows - 1) / strip_rows;
  const int64_t steps = strips * block.tap_count * block.depth;
  Prefetch prefetch = {static_cast<const char*>(block.b), 0};
  if (block.upcoming && steps > 0) {
    prefetch = {block.upcoming, smaller(64, (block.upcoming_size + steps - 1) / steps)};
  }
  // Strips of nearly equal height, because a very low one would wait on its few sums.
  const int64_t height = block.rows / strips, taller = block.rows % strips;
  for (int64_t strip = 0, first = 0; strip < strips; ++strip) {
    const int64_t rows = height + (strip < taller);
    find_strip<Vectors>(rows, lane_list<strip_rows>)(block, first, prefetch);
    first += rows;
  }
}

}  // namespace

void multiply(const Block& block) { multiply_panel(block); }

void drain_rows(const float* sums, int64_t pitch, int64_t rows, int64_t columns, const Sink& given) {
  const Sink sink = given;  // a copy, which no store can change
  constexpr int group = 8;
  for (int64_t row = 0; row < rows; row += group) {
    for (int64_t column = 0; column < columns; column += lanes) {
      Floats part[group][1];
#pragma GCC unroll 8
      for (int i = 0; i < group; ++i)
        part[i][0] = load_up_to<Floats>(sums + smaller(row + i, rows - 1) * pitch + column, columns - column);
      drain_up_to(sink, row, column, part, rows - row, columns - column);
    }
  }
}

}  // namespace kilnrt::cpu::KILNRT_ISA
