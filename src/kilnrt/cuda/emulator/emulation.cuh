// intrinsics.cuh for the host, in tests. A block's threads are coroutines that take turns between
// barriers; blocks run one after another.
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define DEVICE static inline
#define SHARED static
#define SIZED_AT_LAUNCH(T, name) alignas(16) static T name[(1 << 18) / sizeof(T)]
#define KERNEL(name, ...) void kernel(const Params& p)

struct Position {
  unsigned x;
};
static Position threadIdx, blockIdx, gridDim;
static ucontext_t scheduler, threads[1024];

static bool is_at_barrier[1024];

// The threads of a warp are in step if each gives up its turn here.
DEVICE void __syncwarp() { swapcontext(&threads[threadIdx.x], &scheduler); }
DEVICE void __syncthreads() { is_at_barrier[threadIdx.x] = true, __syncwarp(); }

DEVICE int min(int a, int b) { return a < b ? a : b; }
DEVICE int max(int a, int b) { return a > b ? a : b; }
DEVICE int __clzll(unsigned long long x) { return __builtin_clzll(x); }

template <typename T>
T from_lane_xor(T value, int mask) {
  static T lanes[1024];
  lanes[threadIdx.x] = value;
  __syncwarp();
  value = lanes[threadIdx.x ^ mask];
  __syncwarp();
  return value;
}

DEVICE int __reduce_min_sync(unsigned, int x) {
  for (int mask = 1; mask < 32; mask *= 2) x = min(x, from_lane_xor(x, mask));
  return x;
}
DEVICE int __reduce_max_sync(unsigned lanes, int x) { return -__reduce_min_sync(lanes, -x); }
DEVICE bool __all_sync(unsigned lanes, bool x) { return __reduce_min_sync(lanes, x); }

template <typename T>
T atomicCAS(T* address, T expected, T value) {
  const T found = *address;
  if (found == expected) *address = value;
  return found;
}

template <typename T>
T atomicAdd(T* address, T value) {
  const T found = *address;
  *address += value;
  return found;
}

DEVICE void atomic_add_four(float* to, const float* x) {
  for (int i = 0; i < 4; ++i) to[i] += x[i];
}

// The back end fills these in, so that there is one definition of the half types on the host.
extern "C" {
float (*f16_to_float)(unsigned short);
unsigned short (*float_to_f16)(float);
unsigned short (*float_to_bf16)(float);
}

DEVICE unsigned floats_to_f16(float low, float high) {
  return float_to_f16(low) | (unsigned)float_to_f16(high) << 16;
}
DEVICE unsigned floats_to_bf16(float low, float high) {
  return float_to_bf16(low) | (unsigned)float_to_bf16(high) << 16;
}
DEVICE float __fmul_rn(float a, float b) { return a * b; }
DEVICE double __dmul_rn(double a, double b) { return a * b; }
DEVICE float exp2_of(float x) { return exp2f(x); }
DEVICE float log2_of(float x) { return log2f(x); }
DEVICE float limit_size(float x, float size) { return x > size ? size : x < -size ? -size : x; }
DEVICE unsigned floats_to_int8(const float* x) {
  unsigned word = 0;
  for (int i = 0; i < 4; ++i)
    word |= (x[i] != x[i] ? 0 : (int)rintf(fminf(fmaxf(x[i], -128), 127)) & 255U) << 8 * i;
  return word;
}
DEVICE float slow_quotient(float a, float b) { return a / b; }
DEVICE float quotient_of(float a, float b) { return a / b; }
DEVICE float rsqrtf(float x) { return 1 / sqrtf(x); }
DEVICE double rsqrt(double x) { return 1 / sqrt(x); }
DEVICE void keep_together(unsigned (&)[4]) {}
DEVICE void start_copy(void* to, const void* from, bool exists) {
  exists ? memcpy(to, from, 16) : memset(to, 0, 16);
}
DEVICE void start_passing_copy(void* to, const void* from, bool exists) { start_copy(to, from, exists); }
DEVICE void end_group_of_copies() {}
template <int PENDING>
void wait_for_groups() {}
DEVICE void wait_for_copies() {}
DEVICE void wait_for_inputs() {}
DEVICE void let_next_kernel_start() {}

DEVICE unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned word = 0;
  for (int i = 0; i < 4; ++i) word |= (bytes >> (picks >> 4 * i & 7) * 8 & 255) << 8 * i;
  return word;
}

template <typename A, typename B>
constexpr bool is_same = __is_same(A, B);

template <typename T>
float half_of(unsigned pair, int i) {
  return widen(T{(unsigned short)(pair >> 16 * i)});
}

template <typename T>
unsigned fma_of_pairs(unsigned a, unsigned b, unsigned c) {
  const auto at = [&](int i) { return fmaf(half_of<T>(a, i), half_of<T>(b, i), half_of<T>(c, i)); };
  return pair_of(T{}, at(0), at(1));
}

DEVICE void load_fragment(unsigned (&r)[4], const void* row) {
  static const unsigned* rows[1024];
  rows[threadIdx.x] = (const unsigned*)row;
  __syncwarp();
  for (int i = 0; i < 4; ++i)
    r[i] = rows[threadIdx.x / 32 * 32 + 8 * i + threadIdx.x % 32 / 4][threadIdx.x % 4];
  __syncwarp();
}

DEVICE void load_transposed(unsigned (&r)[4], const void* row) {
  static const unsigned short* rows[1024];
  rows[threadIdx.x] = (const unsigned short*)row;
  __syncwarp();
  for (int i = 0; i < 4; ++i) {
    const unsigned short** two = rows + threadIdx.x / 32 * 32 + 8 * i + threadIdx.x % 4 * 2;
    r[i] = two[0][threadIdx.x % 32 / 4] | (unsigned)two[1][threadIdx.x % 32 / 4] << 16;
  }
  __syncwarp();
}

DEVICE unsigned to_tf32(unsigned bits) { return ~bits & 0x7f800000 ? (bits + 0x1000) & ~0x1fffU : bits; }

DEVICE float number_of(float x) { return x; }
DEVICE int number_of(signed char x) { return x; }
template <typename T>
float number_of(T x) {
  return widen(x);
}

template <typename T, typename Sum>
void multiply_fragments(Sum (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  constexpr int ITEMS = 4 / sizeof(T);  // of a word
  static Sum left[1024][4][ITEMS], right[1024][2][ITEMS];
  const unsigned b[] = {b0, b1};
  for (int i = 0; i < 4 * ITEMS; ++i) left[threadIdx.x][i / ITEMS][i % ITEMS] = number_of(((const T*)a)[i]);
  for (int i = 0; i < 2 * ITEMS; ++i) right[threadIdx.x][i / ITEMS][i % ITEMS] = number_of(((const T*)b)[i]);
  __syncwarp();
  for (int i = 0; i < 4; ++i) {
    const unsigned row = threadIdx.x / 4 * 4,
                   column = threadIdx.x / 32 * 32 + (threadIdx.x % 4 * 2 + i % 2) * 4;
    for (int word = 0; word < 8; ++word) {
      for (int k = 0; k < ITEMS; ++k)
        d[i] += left[row + word % 4][word / 4 * 2 + i / 2][k] * right[column + word % 4][word / 4][k];
    }
  }
  __syncwarp();
}

#undef DEVICE
#define DEVICE inline

static void (*current_kernel)(const void*);
static const void* current_params;
static unsigned finished_threads;
static bool is_finished[1024];

static void run_thread() {
  current_kernel(current_params);
  is_finished[threadIdx.x] = true;
  ++finished_threads;
}

static void run_block_in_turns(unsigned count) {
  constexpr size_t stack_size = 1 << 16;
  static char* stacks = (char*)malloc(1024 * stack_size);
  for (unsigned i = 0; i < count; ++i) {
    getcontext(&threads[i]);
    threads[i].uc_stack = {stacks + i * stack_size, 0, stack_size};
    threads[i].uc_link = &scheduler;
    makecontext(&threads[i], run_thread, 0);
    is_finished[i] = false;
  }
  for (finished_threads = 0; finished_threads < count;) {
    bool all_wait = true;
    for (threadIdx.x = 0; threadIdx.x < count; ++threadIdx.x) {
      if (is_finished[threadIdx.x] || is_at_barrier[threadIdx.x]) continue;
      all_wait = false;
      swapcontext(&scheduler, &threads[threadIdx.x]);
    }
    if (all_wait) memset(is_at_barrier, 0, count);
  }
}

static void run_grid(void (*kernel)(const void*), const void* params, unsigned blocks, unsigned count,
                     bool cooperates) {
  current_kernel = kernel;
  current_params = params;
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    if (cooperates) run_block_in_turns(count);
    for (threadIdx.x = 0; !cooperates && threadIdx.x < count; ++threadIdx.x) kernel(params);
  }
}
