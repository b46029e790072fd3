// What the inner loops for narrow types are given.
#pragma once

#include <cstdint>

#include "kilnrt/base/dtype.h"

namespace kilnrt::cpu {

// --- Products of narrow operands. A unit is four bytes of neighbours along K: two bfloat16 or four int8.

// Rows of the left operand, each made of runs as in Block, to be copied side by side.
struct RowRuns {
  const char* from;
  int64_t size;                // of an element
  const int64_t* row_offsets;  // in elements; without them, rows are `pitch` apart
  int64_t pitch;
  const int64_t* taps;
  int64_t tap_count, length;  // of a run
  int64_t rows;
  char* to;
  int64_t to_pitch;  // in bytes
};

// Up to NarrowKernel::strip gathered rows, times one panel.
struct NarrowBlock {
  const char* a;
  int64_t a_pitch, rows;
  const char* b;  // [depth, columns rounded up to whole vectors] units
  int64_t depth, columns;
  void* sums;         // float32 or int32, with room for a whole strip
  int64_t sum_pitch;  // in bytes
  // What the kernel has worked out about the panel, unless the panel `is_new`.
  char* notes;
  bool is_new;
  const char* upcoming;  // as in Block
  int64_t upcoming_size;
};

constexpr int64_t narrow_notes_size = 4096;

struct NarrowKernel {
  int strip;      // rows
  int expansion;  // a gathered row takes this many times its cache lines
  int rate;       // roughly, products of units a cycle
  void (*gather)(const RowRuns& runs);
  void (*multiply)(const NarrowBlock& block);
  // If not null, a thread calls these before and after it multiplies.
  void (*acquire)();
  void (*release)();
};

class NarrowKernelInUse {
 public:
  explicit NarrowKernelInUse(const NarrowKernel& kernel) : kernel_(kernel) {
    if (kernel_.acquire) kernel_.acquire();
  }
  NarrowKernelInUse(const NarrowKernelInUse&) = delete;
  NarrowKernelInUse& operator=(const NarrowKernelInUse&) = delete;
  ~NarrowKernelInUse() {
    if (kernel_.release) kernel_.release();
  }

 private:
  const NarrowKernel& kernel_;
};

// Instructions that not every processor of an instruction set has.
enum class Extension : uint8_t { none, dot_products, amx };

// --- Narrow weights that are multiplied in float32

// A part of a panel. Its elements stand for (q - zero) * scale + offset.
struct NarrowWeights {
  DType dtype;  // with uint8, a byte holds two neighbours along K, each 8 more than its q
  const char* data;
  int64_t first, depth, columns;  // the first two along K
  // Each may be null. They start at the panel's columns, and have a row of `pitch` elements for each group.
  const char *scale, *zero, *offset;
  DType scale_type;
  int64_t group, pitch;
};

// Up to this many rows are multiplied by narrow weights as they are read, four rows at a time.
constexpr int64_t few_rows = 8;

}  // namespace kilnrt::cpu
