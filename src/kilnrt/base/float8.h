// Conversions between float and the bits of the float8 types, as PyTorch does them: to nearest, ties to even.
// Past its range e4m3, which has no infinity, gives NaN. They serve single numbers and vectors alike.
#pragma once  // internal

#include <cstdint>

namespace kilnrt {

// `digits` is the number of bits in the mantissa. The eight bits are the lowest of a word.
template <int digits, typename Floats = float, typename Words = uint32_t>
struct Float8 {
  static constexpr uint32_t bias = (1U << (6 - digits)) - 1, dropped = 23 - digits;
  static constexpr uint32_t rebase = (127 - bias) << 23;
  // The power of two whose last place is that of a subnormal.
  static constexpr uint32_t ruler = (128 - bias + dropped) << 23;
  static constexpr uint32_t beyond = digits == 3 ? 0x7f : 0x7c;

  [[gnu::always_inline]] static Floats decode(Words bits) {
    const Words magnitude = bits & 0x7f;
    const Floats tiny = __builtin_bit_cast(Floats, magnitude + ruler) - __builtin_bit_cast(float, ruler);
    const Words finite =
        magnitude < (1U << digits) ? __builtin_bit_cast(Words, tiny) : (magnitude << dropped) + rebase;
    const Words whole = magnitude >= beyond ? magnitude << dropped | 0x7f800000 : finite;
    return __builtin_bit_cast(Floats, whole | (bits & 0x80) << 24);
  }

  [[gnu::always_inline]] static Words encode(Floats value) {
    const auto bits = __builtin_bit_cast(Words, value);
    const Words magnitude = bits & 0x7fffffff;
    const Words normal =
        (magnitude - rebase + (1U << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped;
    const Floats tiny = __builtin_bit_cast(Floats, magnitude) + __builtin_bit_cast(float, ruler);
    const Words finite = magnitude < rebase + (1U << 23) ? __builtin_bit_cast(Words, tiny) - ruler : normal;
    const Words bounded = finite < beyond ? finite : Words{} + beyond;
    return (magnitude > 0x7f800000 ? Words{} + 0x7f : bounded) | (bits >> 24 & 0x80);
  }
};

using E4m3 = Float8<3>;
using E5m2 = Float8<2>;

}  // namespace kilnrt
