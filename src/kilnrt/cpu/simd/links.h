// An epilogue as a chain of links. Each is a precompiled function that gets a vector of each of eight rows in
// registers, does one thing to them, and jumps to the next. Values are float32 or int32.
#pragma once

#include <cstdint>

#include "kilnrt/network/functions.h"

namespace kilnrt::cpu {

// Where a link's other operand is.
enum class Source : uint8_t {
  literal,
  slot,      // saved by an earlier link
  sums,      // of the GEMM
  columns,   // in a buffer: one for each column
  rows,      // one for each row
  elements,  // one for each element
};

struct LinkKind {
  enum class Action : uint8_t {
    load,      // of `dtype`, widened
    unary,     // `fn` of the value
    binary,    // `fn` of the value and the source
    reversed,  // `fn` of the source and the value
    narrow,    // to the nearest value of `dtype`, or its low bits, still held wide
    to_float,
    zero_nan,
    save,   // to a slot
    store,  // elements of `dtype`, which the value fits
    end,
  };

  Action action;
  DType dtype = DType::f32;
  Fn fn = Fn::cast;
  Source source = Source::literal;
};

using LinkCode = void (*)();

struct Link {
  LinkCode code;
  int32_t number;         // of the buffer or the slot, or else the bits of the literal
  int64_t offset, pitch;  // in bytes
};

constexpr int link_slots = 8;

// A run over a block of the result that lies in one panel.
struct ChainCall {
  const Link *whole, *edge;  // the chain for full groups of vectors, and for the others
  void* const* addresses;
  const void* sums;  // the block's, in rows of a panel
  int64_t row, column, rows, columns;
  // How far on the block lies that will be finished next. Its operands are fetched meanwhile.
  int64_t rows_ahead, columns_ahead;
};

}  // namespace kilnrt::cpu
