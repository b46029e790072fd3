// Sixteen bytes of one column's weights, and how they become the words that tensor cores multiply.
// Each weight is rounded to Element, as it is where eager dequantises the whole matrix.
// The generator defines the types, the constants and the addresses.

constexpr bool IS_NARROW = WEIGHT_BITS < 8 * sizeof(Element);
constexpr int RUN = 128 / WEIGHT_BITS;  // weights
constexpr int RUNS = DEPTH / RUN;       // of a column
constexpr int WORDS = RUN * sizeof(Element) / 4;

using Bits = Pack<Weight, 16 / sizeof(Weight)>;

DEVICE const Bits* run_address(const Params& p, int column, int run) {
  return (const Bits*)WEIGHTS + column * (i64)COLUMN_PITCH + run;
}

struct Run {
  Bits bits;
  Scale scale;
  Shift shift;  // a zero point or an offset

  DEVICE void load(const Params& p, int column, int run) {
    bits = *run_address(p, column, run);
    const i64 cell = (unsigned)run / (RUNS / GROUPS) * (i64)COLUMNS + column;
    if (HAS_SCALE) scale = SCALES[cell];
    if (HAS_ZERO || HAS_OFFSET) shift = SHIFTS[cell];
  }

  // An integer goes into the low bits of 2^23, since a conversion has a quarter of the speed.
  DEVICE float value(int i) const {
    const float zero = HAS_ZERO ? (float)widen(shift) : 0;
    float level;
    if (WEIGHT_BITS == 4) {
      level = bit_cast<float>(bits.words[i / 8] >> i % 8 * 4 & 15 | 0x4b000000) - (0x1p23f + 8 + zero);
    } else if (IS_INTEGER) {
      const unsigned biased = __byte_perm(bits.words[i / 4] ^ 0x80808080, 0x4b000000, 0x7440 + i % 4);
      level = bit_cast<float>(biased) - (0x1p23f + 128 + zero);
    } else {
      level = (float)widen(bits[i]) - zero;
    }
    if (!HAS_SCALE) return level;
    const float factor = (float)widen(scale);
    return HAS_OFFSET ? fmaf(level, factor, (float)widen(shift)) : level * factor;
  }

  // Two four-bit weights, each in the low bits of a half that counts in units from UNITS_FROM.
  template <typename T = Element>
  DEVICE unsigned levels(int i) const {
    const unsigned nibbles = bits.words[i / 4];
    const unsigned spread = __byte_perm(nibbles, nibbles >> 4, 0x0400 + i % 4 * 0x0101);
    return (spread & 0x000f000f) | pair_of(T{}, UNITS_FROM, UNITS_FROM);
  }

  template <typename T = Element>
  DEVICE unsigned word(int i) const {
    if constexpr (!IS_NARROW) {
      return bits.words[i];
    } else if constexpr (IN_PAIRS) {
      const auto twice = [](float x) { return pair_of(T{}, x, x); };
      unsigned pair = fma_of_pairs<T>(levels<T>(i), twice(1), twice(-UNITS_FROM - 8));
      if (HAS_ZERO) pair = fma_of_pairs<T>(pair, twice(1), twice(-(float)widen(shift)));
      return fma_of_pairs<T>(pair, twice((float)widen(scale)),
                             twice(HAS_OFFSET ? (float)widen(shift) : -0.f));
    } else {
      return pair_of(T{}, value(2 * i), value(2 * i + 1));
    }
  }
};
