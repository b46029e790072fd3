// Sorts a short row by counting, for each entry, those that go before it. That takes one barrier, where a
// bitonic sort takes dozens. PARTS neighbouring threads share the counting for one entry.

KERNEL(kilnrt_rank, THREADS) {
  constexpr int SPAN = THREADS / PARTS;
  using Key = decltype(key_at(p, 0, 0));
  SHARED Key keys[SPAN];
  let_next_kernel_start();
  wait_for_inputs();
  if (threadIdx.x < SPAN)
    keys[threadIdx.x] = threadIdx.x < LENGTH ? key_at(p, blockIdx.x, threadIdx.x) : ~(Key)0;
  __syncthreads();
  const int own = threadIdx.x / PARTS;
  int rank = 0;
#pragma unroll
  for (int first = 0; first < SPAN; first += PARTS) {
    const int other = first + threadIdx.x % PARTS;
    rank += other < own ? keys[other] <= keys[own] : keys[other] < keys[own];
  }
  fold_across<PARTS, 1, THREADS, 1>(&rank, [](int a, int b) { return a + b; });
  if (threadIdx.x % PARTS == 0 && rank < COUNT) OUTPUT[blockIdx.x * (i64)COUNT + rank] = own;
}
