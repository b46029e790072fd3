// Unsigned numbers that are in the order that a sort is to give.

template <typename Key, typename Float>
DEVICE Key key_of_float(Float x) {
  constexpr Key SIGN = (Key)1 << (8 * sizeof(Key) - 1);
  const Key bits = x == 0 ? 0 : bit_cast<Key>(x);
  return x != x ? ~(Key)0 : bits & SIGN ? ~bits : bits | SIGN;
}

DEVICE u64 key_of(i64 x) { return (u64)x ^ 1ULL << 63; }
DEVICE unsigned key_of(int x) { return (unsigned)x ^ 1U << 31; }
DEVICE u64 key_of(double x) { return key_of_float<u64>(x); }
DEVICE unsigned key_of(float x) { return key_of_float<unsigned>(x); }

template <bool IS_DESCENDING, typename T>
DEVICE auto key_for(T x) {
  return IS_DESCENDING ? ~key_of(x) : key_of(x);
}
