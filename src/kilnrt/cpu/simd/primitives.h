// The inner loops of the CPU back end. The sources in this folder are compiled once for each
// instruction set, and `primitives()` picks the best build that the processor can run.
#pragma once

#include <cstdint>

#include "kilnrt/cpu/simd/links.h"
#include "kilnrt/cpu/simd/narrow.h"

namespace kilnrt::cpu {

// Rows of elements, `pitch` bytes apart. A row that is `repeated` holds one element for all columns.
struct Tile {
  char* data = nullptr;
  int64_t pitch = 0;
  bool repeated = false;
};

struct Call {
  Tile out;
  Tile in[3];
  int64_t rows, columns;
};

using Primitive = void (*)(const Call&);

// Elements with any spacing, in bytes.
struct Grid {
  char* data;
  int64_t pitch, step;
};

// Folds `from` into `to`, in float32. The step of `to` is one element, and that of `from` one or two.
using Merge = void (*)(Grid to, Grid from, int64_t rows, int64_t columns);

// As Merge, for elements that lie at `offsets` in every row of `from`. Columns where `mask` is 0 are skipped.
using Gather = void (*)(Grid to, Grid from, const int64_t* offsets, const int32_t* mask, int64_t rows,
                        int64_t columns);

// Where sums go: c = clamp((sums + c + bias) * scale + shift + addend), each part of which is optional.
// NaN stays NaN.
struct Sink {
  float* c;
  int64_t pitch;  // in elements
  bool accumulates = false;
  const float *bias = nullptr, *scale = nullptr, *shift = nullptr;  // one for each column
  const float* addend = nullptr;
  int64_t addend_pitch = 0;
  bool clamps = false;
  float low = 0, high = 0;
  // Where the results will be stored in the end, if known. It is fetched meanwhile.
  const float* destination = nullptr;
  int64_t destination_pitch = 0;
};

// The product a * b, where b is one packed panel. A row of `a` is made of `tap_count` runs of
// `depth` elements: a convolution has a run for each part of its window, a plain product has one.
struct Block {
  const float* a;
  const int64_t* row_offsets = nullptr;  // in elements; without them, rows are `a_pitch` apart
  int64_t a_pitch = 0;
  const int64_t* taps = nullptr;  // where each run starts, from the start of its row
  int64_t tap_count = 1;
  int64_t rows, depth, columns;
  const void* b;  // [tap_count * depth, columns rounded up to whole vectors]
  Sink sink;
  // Memory to bring into the cache meanwhile: the weights that come next.
  const char* upcoming = nullptr;
  int64_t upcoming_size = 0;
  bool rows_are_cold = false;  // so that each strip had better fetch those of the next
};

// One line of a depthwise convolution's result, for up to a panel of channels.
struct Sweep {
  const float* const* rows;  // the input lines under the window; null for those outside the input
  int64_t row_count;
  int64_t taps, stride, dilation, before;  // of the window, along the line
  int64_t width, pixel_pitch;              // of the input
  const float* weights;                    // [row_count * taps, weight_pitch]
  int64_t weight_pitch;
  int64_t pixels, channels;
  Sink sink;
};

// What a Sweep has besides, when each result takes several channels or several results take one.
struct Groups {
  int64_t inputs;                // of each group. They have consecutive rows of the weights.
  int64_t row_pitch, tap_pitch;  // of the weights
  bool is_padded;                // whether pixels outside the input may count as zeros
};

// Up to a vector of a Sweep's channels, whose inputs lie within one vector.
struct GroupVector {
  int64_t column, count;
  int64_t first_input, input_count;
  int32_t picks[16];  // for each lane, where its group starts, from `first_input`
};

// `value` takes the place of a score whose mask is NaN or equals `marker`.
struct Fill {
  float value, marker;
};

struct Exponentials {
  float sum, peak;
};

constexpr int64_t keys_at_once = 128, keys_ahead = 16;

// Up to `keys_at_once` keys or values. `rows` goes on to a whole vector of them, and then for `keys_ahead`
// more, which are only fetched.
struct KeyRows {
  const char* const* rows;
  int64_t count, depth;
};

// For `count` queries, or rows of the result, that lie `pitch` apart. Each has `keys_at_once` scores or
// weights.
struct KeyKernel {
  void (*score)(const KeyRows& keys, const float* queries, int64_t pitch, int64_t count, float* scores);
  void (*weigh)(const KeyRows& values, const float* weights, int64_t count, float* out, int64_t pitch);
};

// Values are held as i32 (bool too), i64, f32 or f64. Other types only move and convert.
struct Primitives {
  const char* name;
  int lanes;  // floats in a vector
  int panel;  // columns in a full panel
  int strip;  // rows that `multiply` takes at once

  Primitive (*map)(Fn fn, DType type);
  // Between held types, or between a narrow type and its arithmetic type.
  Primitive (*convert)(DType from, DType to);
  // float32 to the nearest value of a half type, still as float32.
  Primitive (*round_to)(DType half);
  Primitive (*copy)(int size);
  // Each row to one element, and each column to one element.
  Primitive (*fold_rows)(Fn fn, DType type);
  Primitive (*fold_columns)(Fn fn, DType type);
  void (*move)(int size, Grid to, Grid from, int64_t rows, int64_t columns);
  Merge (*merge)(Fn fn);           // null unless it is add or max
  Gather (*gather)(const Fn* fn);  // without a function it copies; null if there is no fast way
  void (*multiply)(const Block& block);
  // The same for a few rows of one run, and a whole panel of `weights` in place of `b`.
  void (*multiply_few)(const Block& block, const NarrowWeights& weights);
  void (*widen_weights)(const NarrowWeights& weights, float* to);
  // Rounds a part of a panel to bfloat16, in units.
  void (*pair_rows)(const float* from, int64_t rows, int64_t width, void* to);
  const NarrowKernel* (*narrow_kernel)(DType dtype, Extension extension);
  LinkCode (*link)(const LinkKind& kind, bool whole);  // null if there is none
  void (*join_links)(Link* whole, int64_t count);      // makes one of each common run
  void (*run_chain)(const ChainCall& call);
  void (*sweep)(const Sweep& sweep);
  void (*sweep_groups)(const Sweep& sweep, const Groups& groups, const GroupVector& vector);
  // Sends sums that lie in memory, in rows `pitch` elements apart, to a sink.
  void (*drain_rows)(const float* sums, int64_t pitch, int64_t rows, int64_t columns, const Sink& sink);
  // Winograd's F(2x2, 3x3). The first turns 9 runs of `count` weights, `pitch` apart, into as many for the 12
  // points that are not corners. The second turns 4x4 pixels into [16, channels]. The third turns tiles of
  // [16, panel] sums into the upper or lower `half` of their pixels, and says whether those are finite.
  void (*transform_filters)(const float* taps, int64_t pitch, int64_t count, float* out, int64_t out_pitch);
  void (*transform_input)(const float* const* pixels, int64_t channels, float* out);
  bool (*transform_output)(const float* tiles, int64_t pitch, int half, int64_t pixels, int64_t columns,
                           const Sink& sink);
  // The heart of a softmax. Replaces each x with exp(y - max y), where y is x * scale + mask, and
  // returns their sum and max y. The sum is 0 if every y is minus infinity. The row must end on a whole
  // vector.
  Exponentials (*exponentiate)(float* row, int64_t count, float scale, const float* mask, const Fill* fill);
  KeyKernel (*key_kernel)(DType dtype);
};

// The environment variable KILNRT_CPU_ISA (baseline, avx2, avx512 or amx) sets an upper limit.
const Primitives& primitives();
// The best for operands of this type. Null if they are better widened.
const NarrowKernel* narrow_kernel(DType dtype);

}  // namespace kilnrt::cpu
