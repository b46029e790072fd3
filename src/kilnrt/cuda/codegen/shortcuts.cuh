// The code for the patterns of shortcuts.h.

// GELU makes these the commonest functions in an epilogue. Both are within 3e-7, and reach 0 and 2.
DEVICE float one_plus_erf(float x) {
  const float size = fn_min(fabsf(x), 4.0f);
  const float exponent = size * polynomial(size, 0.000100219884f, -0.000461566407f, -0.00230225129f,
                                           0.0294525269f, -0.148963675f, -0.918328643f, -1.62791371f);
  return 1 + copysignf(1 - exp2_of(exponent), x);
}

DEVICE float one_plus_tanh(float x) {
  const float small = exp2_of(fabsf(x) * -2.88539008f);
  return 1 + copysignf(1 - quotient_of(2 * small, 1 + small), x);
}

// These two are within 1e-6 of the result, which is a five-hundredth of float16's last place.
DEVICE float short_log1p(float x) {
  const float near = polynomial(x, 0.157255515f, -0.181273133f, 0.199462444f, -0.249533519f, 0.333339006f,
                                -0.500003695f, 1.0f);
  const float far = log2_of(1 + x);
  const bool is_near = fabsf(x) < 0.25f;
  return is_near ? near * x : far * 0.693147182f;
}

DEVICE float short_expm1(float x) {
  const float near = polynomial(x, 0.00835071132f, 0.0417753011f, 0.166666329f, 0.499998301f, 1.0f);
  const float far = exp2_of(x * 1.44269502f);
  return fabsf(x) < 0.25f ? near * x : far - 1;
}

template <typename T, int N>
DEVICE Pack<T, N> saturated_pack(const float* x) {
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N / 4; ++i) {
    const float* four = x + 4 * i;
    if constexpr (is_same<T, signed char>) {
      pack.words[i] = floats_to_int8(four);
    } else {
#if __CUDA_ARCH__ >= 890
      pack.words[i] = floats_to_e4m3(four);
#else
      T items[4];
      for (int j = 0; j < 4; ++j) narrow(items[j], fn_min(fn_max(four[j], -448.0f), 448.0f));
      pack.words[i] = bit_cast<unsigned>(items);
#endif
    }
  }
  return pack;
}

// Divides for saturated_pack, which cares nothing for the digits of a quotient that is huge or tiny. For the
// others, one correction by the remainder rounds as a division does, given a reciprocal that is rounded
// right.
template <int N>
DEVICE void divide_all(float* x, float divisor) {
  const float reciprocal = 1 / divisor;
  if (divisor > 0x1p-60f && divisor < 0x1p60f) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float bounded = limit_size(x[i], 512 * divisor), guess = bounded * reciprocal;
      x[i] = fmaf(-fmaf(guess, divisor, -bounded), reciprocal, guess);
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = slow_quotient(x[i], divisor);
  }
}

// With a word of -0, a product keeps the sign of its zero.
#define PAIRWISE(name, ...)                                           \
  template <typename T, int N>                                        \
  DEVICE Pack<T, N> name##_packs(Pack<T, N> x, const Pack<T, N>& y) { \
    _Pragma("unroll") for (int i = 0; i < N / 2; ++i) {               \
      const unsigned a = x.words[i], b = y.words[i];                  \
      x.words[i] = fma_of_pairs<T>(__VA_ARGS__);                      \
    }                                                                 \
    return x;                                                         \
  }
template <typename T>
constexpr unsigned pair_of_ones = is_same<T, f16> ? 0x3c003c00 : 0x3f803f80;
PAIRWISE(add, a, pair_of_ones<T>, b)
PAIRWISE(sub, b, pair_of_ones<T> | 0x80008000, a)
PAIRWISE(mul, a, b, 0x80008000)
