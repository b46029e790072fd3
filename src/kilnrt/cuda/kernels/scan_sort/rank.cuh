// Sorts a row of up to SPAN by counting, for each entry, those that go before it. That takes one barrier,
// where a bitonic sort takes dozens. PARTS neighbouring threads share the counting for one entry.
template <int SPAN, int PARTS, bool IS_DESCENDING, typename T>
DEVICE void rank_row(const T* input, i64* output, int length, int count) {
  using Key = decltype(key_of(T{}));
  SHARED Key keys[SPAN];
  if (threadIdx.x < SPAN)
    keys[threadIdx.x] = threadIdx.x < length ? key_for<IS_DESCENDING>(input[threadIdx.x]) : ~(Key)0;
  __syncthreads();
  const int own = threadIdx.x / PARTS;
  if (own >= SPAN) return;
  int rank = 0;
#pragma unroll
  for (int first = 0; first < SPAN; first += PARTS) {
    const int other = first + threadIdx.x % PARTS;
    rank += other < own ? keys[other] <= keys[own] : keys[other] < keys[own];
  }
  fold_across<PARTS, 1, SPAN * PARTS, 1>(&rank, [](int a, int b) { return a + b; });
  if (threadIdx.x % PARTS == 0 && rank < count) output[rank] = own;
}
