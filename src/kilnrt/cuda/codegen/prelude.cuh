// What every generated kernel starts with: storage types, scalar functions and reductions.

using i64 = long long;
using u64 = unsigned long long;

struct f16 {
  unsigned short bits;
};
struct bf16 {
  unsigned short bits;
};

template <int DIGITS>
struct Float8 {
  unsigned char bits;
};
using e4m3 = Float8<3>;
using e5m2 = Float8<2>;

template <typename To, typename From>
DEVICE To bit_cast(const From& from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// --- Values are stored in their own type and held in their arithmetic type.

template <typename T>
DEVICE T widen(T x) {
  return x;
}
DEVICE float widen(f16 x) { return f16_to_float(x.bits); }
DEVICE float widen(bf16 x) { return bit_cast<float>((unsigned)x.bits << 16); }
DEVICE float widen(e5m2 x) { return f16_to_float((unsigned short)(x.bits << 8)); }
DEVICE float widen(e4m3 x) {
#if __CUDA_ARCH__ >= 890
  unsigned halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((unsigned short)x.bits));
  return f16_to_float((unsigned short)halves);
#else
  const int magnitude = x.bits & 0x7f;
  return f16_to_float(
             (unsigned short)((magnitude == 0x7f ? 0x7e00 : magnitude << 7) | (x.bits & 0x80) << 8)) *
         256;
#endif
}

template <typename T, typename From>
DEVICE void narrow(T& to, From x) {
  to = (T)x;
}
DEVICE void narrow(f16& to, float x) { to.bits = (unsigned short)floats_to_f16(x, 0); }
DEVICE void narrow(bf16& to, float x) { to.bits = (unsigned short)floats_to_bf16(x, 0); }

// Past the largest number, e4m3 gives NaN and e5m2 infinity. The instructions would stop at it.
template <int DIGITS>
DEVICE void narrow(Float8<DIGITS>& to, float x) {
  const unsigned bits = bit_cast<unsigned>(x), sign = bits >> 24 & 0x80;
#if __CUDA_ARCH__ >= 890
  unsigned short within;
  if constexpr (DIGITS == 3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(within) : "f"(x));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(within) : "f"(x));
  }
#else
  constexpr unsigned bias = (1 << (6 - DIGITS)) - 1, dropped = 23 - DIGITS;
  constexpr unsigned rebase = (127 - bias) << 23, ruler = (128 - bias + dropped) << 23;
  const unsigned magnitude = bits & 0x7fffffff;
  const unsigned normal =
      (magnitude - rebase + (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped;
  const unsigned tiny = bit_cast<unsigned>(fabsf(x) + bit_cast<float>(ruler)) - ruler;
  const unsigned within = sign | (x != x ? 0x7f : magnitude < rebase + (1 << 23) ? tiny : normal);
#endif
  const bool overflows = DIGITS == 3 ? fabsf(x) > 464 : fabsf(x) >= 61440;
  to.bits = (unsigned char)(!overflows ? within : DIGITS == 3 ? 0x7f : sign | 0x7c);
}

template <typename T>
DEVICE float rounded(float x) {
  T stored;
  narrow(stored, x);
  return widen(stored);
}

DEVICE unsigned pair_of(f16, float low, float high) { return floats_to_f16(low, high); }
DEVICE unsigned pair_of(bf16, float low, float high) { return floats_to_bf16(low, high); }

template <typename T>
constexpr bool is_half = false;
template <>
constexpr bool is_half<f16> = true;
template <>
constexpr bool is_half<bf16> = true;

// N neighbouring elements, moved by one access. They are kept as words so that the compiler does not
// take them apart before they are used.
template <typename T, int N, bool = (sizeof(T) * N >= 4)>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  unsigned words[sizeof(T) * N / 4];

  DEVICE T operator[](int i) const {
    if constexpr (sizeof(T) == 8) {
      return bit_cast<T>(words[2 * i] | (u64)words[2 * i + 1] << 32);
    } else {
      return bit_cast<T>(words[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8));
    }
  }
};

template <typename T, int N>
struct alignas(sizeof(T) * N) Pack<T, N, false> {
  T items[N];
  DEVICE T operator[](int i) const { return items[i]; }
};

template <int N, typename T>
DEVICE Pack<T, N> load_pack(const T* address, bool wanted = true) {
  Pack<T, N> pack = {};
  if (wanted) pack = *(const Pack<T, N>*)address;
  return pack;
}

// COUNT packs from `start` on. One that lies outside the buffer is of no use, and any other stands in.
template <typename T, int N, int COUNT>
struct Span {
  Pack<T, N> packs[COUNT];

  template <typename Index>
  DEVICE Span(const T* buffer, Index start, Index size) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      packs[i] = load_pack<N>(buffer + (start + i * N < 0 || start + i * N >= size ? 0 : start + i * N));
      if constexpr (sizeof(T) * N == 16) keep_together(packs[i].words);
    }
  }
  DEVICE T operator[](int i) const { return packs[i / N][i % N]; }
};

template <typename T, int N, typename From>
DEVICE Pack<T, N> make_pack(const From* values) {
  if constexpr (is_half<T> && N > 1) {
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pack.words[i] = pair_of(T{}, values[2 * i], values[2 * i + 1]);
    return pack;
  } else {
    T items[N];
#pragma unroll
    for (int i = 0; i < N; ++i) narrow(items[i], values[i]);
    return bit_cast<Pack<T, N>>(items);
  }
}

template <int N, typename T, typename From>
DEVICE void store_pack(T* address, const From* values) {
  *(Pack<T, N>*)address = make_pack<T, N>(values);
}

// --- The functions that C's maths library lacks. Integers wrap around, and never trap.

#define INTEGER_FUNCTIONS(T, Unsigned)                                                              \
  DEVICE T fn_add(T a, T b) { return (T)((Unsigned)a + (Unsigned)b); }                              \
  DEVICE T fn_sub(T a, T b) { return (T)((Unsigned)a - (Unsigned)b); }                              \
  DEVICE T fn_mul(T a, T b) { return (T)((Unsigned)a * (Unsigned)b); }                              \
  DEVICE T fn_neg(T a) { return fn_sub((T)0, a); }                                                  \
  DEVICE T fn_abs(T a) { return a < 0 ? fn_neg(a) : a; }                                            \
  DEVICE T fn_div(T a, T b) { return b == 0 ? 0 : b == -1 ? fn_neg(a) : a / b; }                    \
  DEVICE T fn_rem(T a, T b) { return b == 0 || b == -1 ? 0 : a % b; }                               \
  DEVICE T fn_bit_not(T a) { return ~a; }                                                           \
  DEVICE T fn_shl(T a, T n) { return (Unsigned)n < 8 * sizeof(T) ? (T)((Unsigned)a << n) : 0; }     \
  DEVICE T fn_shr(T a, T n) { return a >> ((Unsigned)n < 8 * sizeof(T) ? n : 8 * sizeof(T) - 1); }  \
  DEVICE T fn_pow(T a, T n) {                                                                       \
    if (n < 0) return a == 1 || a == -1 ? (n & 1 ? a : 1) : 0;                                      \
    T power = 1;                                                                                    \
    for (; n != 0; n >>= 1, a = fn_mul(a, a)) power = n & 1 ? fn_mul(power, a) : power;             \
    return power;                                                                                   \
  }                                                                                                 \
  DEVICE T floor_div(T a, T b) { return fn_div(a, b) - (fn_rem(a, b) != 0 && (a < 0) != (b < 0)); } \
  DEVICE T floor_mod(T a, T b) { return b == 0 ? 0 : a - floor_div(a, b) * b; }
INTEGER_FUNCTIONS(int, unsigned)
INTEGER_FUNCTIONS(i64, u64)

// Division by a size, whose `inverse` the host has worked out as 2^62 over it, rounded up. That takes three
// instructions instead of twenty, and is exact for narrow indices, which are below 2^31.
DEVICE unsigned quotient_by(unsigned a, unsigned, u64 inverse) {
  return ((u64)a * (unsigned)(inverse >> 32) + ((u64)a * (unsigned)inverse >> 32)) >> 30;
}
DEVICE u64 quotient_by(u64 a, u64 size, u64) { return a / size; }

template <typename T>
DEVICE T remainder_by(T a, T size, u64 inverse) {
  return a - quotient_by(a, size, inverse) * size;
}

// A product is rounded before it is added to, as it is between two eager operators.
#define FLOAT_FUNCTIONS(T, multiply, suffix)               \
  DEVICE T fn_add(T a, T b) { return a + b; }              \
  DEVICE T fn_sub(T a, T b) { return a - b; }              \
  DEVICE T fn_mul(T a, T b) { return multiply(a, b); }     \
  DEVICE T fn_div(T a, T b) { return a / b; }              \
  DEVICE T fn_neg(T a) { return -a; }                      \
  DEVICE T fn_abs(T a) { return fabs##suffix(a); }         \
  DEVICE T fn_round(T a) { return rint##suffix(a); }       \
  DEVICE T fn_rem(T a, T b) { return fmod##suffix(a, b); } \
  DEVICE T fn_pow(T a, T b) { return pow##suffix(a, b); }
FLOAT_FUNCTIONS(float, __fmul_rn, f)
FLOAT_FUNCTIONS(double, __dmul_rn, )

template <typename... Rest>
DEVICE float polynomial(float x, float first, Rest... rest) {
  ((first = fmaf(first, x, rest)), ...);
  return first;
}

// As accurate as CUDA's, and a quarter shorter.
DEVICE float fn_erf(float x) {
  const float near = polynomial(x * x, -0.000603033404f, 0.00500087859f, -0.0267718174f, 0.112819575f,
                                -0.376125067f, 0.128379151f);
  // Further out, log2(1 - erf) is close to a polynomial.
  const float exponent = polynomial(fminf(fabsf(x), 4) - 0.875f, 0.000465283607f, -0.00360439974f,
                                    0.0170426425f, -0.0680760965f, -1.19234598f, -3.50607395f, -2.21139812f);
  const float far = copysignf(1 - exp2_of(exponent), x);
  return fabsf(x) > 0.875f ? far : fmaf(near, x, x);
}
DEVICE double fn_erf(double x) { return erf(x); }

DEVICE bool fn_bit_not(bool a) { return !a; }

template <typename T>
DEVICE T fn_max(T a, T b) {
  return a > b || a != a ? a : b;
}

template <typename T>
DEVICE T fn_min(T a, T b) {
  return a < b || a != a ? a : b;
}

// --- Work across threads

#define BLOCK (p.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x)

// Folds N values over the PARTS threads that lie STRIDE apart in a block, and gives the results to each that
// has `wanted` them.
template <int PARTS, int STRIDE, int THREADS, int N, typename T, typename Fold>
DEVICE void fold_across(T* values, Fold fold, bool wanted = true) {
#pragma unroll
  for (int mask = STRIDE; mask < PARTS * STRIDE && mask < 32; mask *= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = fold(values[i], from_lane_xor(values[i], mask));
  }
  if constexpr (PARTS > 1 && PARTS * STRIDE > 32) {
    // Each call has a `Fold` type of its own, and so memory of its own.
    constexpr int step = STRIDE > 32 ? STRIDE : 32;
    constexpr int count = PARTS * STRIDE / step;
    SHARED T partial[N][THREADS / step][STRIDE];
    const int slot = threadIdx.x / step;
    const int column = threadIdx.x % STRIDE;
    if (threadIdx.x % step < STRIDE) {
#pragma unroll
      for (int i = 0; i < N; ++i) partial[i][slot][column] = values[i];
    }
    __syncthreads();
    if (!wanted) return;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = partial[i][slot / count * count][column];
#pragma unroll
      for (int j = 1; j < count; ++j)
        values[i] = fold(values[i], partial[i][slot / count * count + j][column]);
    }
  }
}

template <typename Word, typename T, typename Fold>
DEVICE void fold_into_word(T* address, T value, Fold fold) {
  static_assert(sizeof(T) == sizeof(Word));
  Word* word = (Word*)address;
  for (Word seen = *word;;) {
    const Word found = atomicCAS(word, seen, bit_cast<Word>((T)fold(bit_cast<T>(seen), value)));
    if (found == seen) return;
    seen = found;
  }
}

template <typename T, typename Value, typename Fold>
DEVICE void fold_into(T* address, Value value, Fold fold) {
  if constexpr (sizeof(T) == 8) {
    fold_into_word<u64>(address, (T)value, fold);
  } else {
    fold_into_word<unsigned>(address, (T)value, fold);
  }
}

DEVICE i64 checked_index(i64 value, i64 limit, bool wanted, int* fault, int code) {
  if ((u64)value < (u64)limit) return value;
  if (wanted) *fault = code;
  return 0;
}
