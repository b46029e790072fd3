// The GPU instructions that portable kernels use. emulation.cuh has the same for the host.
// Generated code includes no headers, which is most of why it compiles in milliseconds.

#define DEVICE __device__ __forceinline__
#define SHARED __shared__
#define SIZED_AT_LAUNCH(T, name) extern __shared__ __align__(16) T name[]
#define KERNEL(name, ...) \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(const __grid_constant__ Params p)

// A load whose words have different uses might otherwise be split into several.
DEVICE void keep_together(unsigned (&words)[4]) {
  asm("" : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3]));
}

DEVICE float f16_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE unsigned floats_to_f16(float low, float high) {
  unsigned bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

DEVICE unsigned floats_to_bf16(float low, float high) {
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

// The hardware's 2^x is good to 2 units in the last place, and gives 0 for a subnormal result.
DEVICE float exp2_of(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float log2_of(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Each rounds to the nearest, and stops at the ends of the type. In int8 a NaN gives 0.
DEVICE unsigned floats_to_int8(const float* x) {
  unsigned word;
  asm("{ .reg .s32 a, b, c, d; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3;"
      " cvt.rni.s32.f32 d, %4; cvt.pack.sat.s8.s32.b32 %0, d, c, 0; cvt.pack.sat.s8.s32.b32 %0, b, a, %0; }"
      : "=r"(word)
      : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
  return word;
}

DEVICE unsigned floats_to_e4m3(const float* x) {
  unsigned word;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      " cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
  return word;
}

// For the rare case, whose code is not to be repeated.
__noinline__ static float slow_quotient(float a, float b) { return a / b; }

// Good to 2 units in the last place over the whole range, and without the branch of an exact division.
DEVICE float quotient_of(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float fn_max(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float fn_min(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Clamps to plus or minus `size`, and keeps NaN.
DEVICE float limit_size(float x, float size) {
#if __CUDA_ARCH__ >= 860
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(size));
  return x;
#else
  return fn_min(fn_max(x, -size), size);
#endif
}

template <typename T>
DEVICE T from_lane_xor(T value, int mask) {
  return (T)__shfl_xor_sync(0xffffffff, +value, mask);
}

// Adds to four aligned floats, each atomically.
DEVICE void atomic_add_four(float* to, const float* x) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(x[0]), "f"(x[1]), "f"(x[2]),
               "f"(x[3]));
#else
  for (int i = 0; i < 4; ++i) atomicAdd(to + i, x[i]);
#endif
}

struct f16;
struct bf16;
template <int DIGITS>
struct Float8;

template <typename A, typename B>
constexpr bool is_same = false;
template <typename T>
constexpr bool is_same<T, T> = true;

// Of two halves in each word.
template <typename T>
DEVICE unsigned fma_of_pairs(unsigned a, unsigned b, unsigned c) {
  if constexpr (is_same<T, f16>) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  if constexpr (is_same<T, bf16>) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

DEVICE unsigned shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

// Four matrices of 8 rows of 16 bytes, as tensor cores take them. Each lane names one row.
DEVICE void load_fragment(unsigned (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(row)));
}

DEVICE void load_transposed(unsigned (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(row)));
}

// Tensor cores would truncate.
DEVICE unsigned to_tf32(unsigned bits) {
  asm("cvt.rna.tf32.f32 %0, %0;" : "+r"(bits));
  return bits;
}

#define MMA(types, sum)                                                                            \
  asm("mma.sync.aligned." types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(d[0]), sum(d[1]), sum(d[2]), sum(d[3])                                                 \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// A warp adds to 16 by 8 sums the product of two matrices of T that are 32 bytes deep.
template <typename T, typename Sum>
DEVICE void multiply_fragments(Sum (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  if constexpr (is_same<T, f16>) MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  if constexpr (is_same<T, bf16>) MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  if constexpr (is_same<T, float>) MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  if constexpr (is_same<T, signed char>) MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  if constexpr (is_same<T, Float8<3>>) MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
}

// Copies 16 bytes into shared memory, or else zeros, without waiting for them.
DEVICE void start_copy(void* to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(exists ? 16 : 0));
}

// The same for what is read once. The L2 cache drops it first, and so keeps code, activations and small
// weights.
DEVICE void start_passing_copy(void* to, const void* from, bool exists) {
  unsigned long long policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(shared_address(to)),
               "l"(from), "r"(exists ? 16 : 0), "l"(policy));
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
DEVICE void end_group_of_copies() { asm volatile("cp.async.commit_group;"); }

template <int PENDING>
DEVICE void wait_for_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Programmatic dependent launch: a kernel may start while the one before it still runs, and must
// touch nothing but constants, and what is sure to be final, until it has waited.
DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
