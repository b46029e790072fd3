// An inclusive scan of one row by THREADS threads, each of which takes eight neighbouring elements at a time.
// One warp needs no barrier, so it may be any of a block's.
template <int THREADS, typename Sum, typename T, typename Fold>
DEVICE void scan_row(const T* input, T* output, i64 length, Sum identity, Fold fold) {
  constexpr int ITEMS = 8;
  const int thread = threadIdx.x % THREADS;
  Sum carried = identity;
  for (i64 start = 0; start < length; start += THREADS * ITEMS) {
    const i64 first = start + thread * ITEMS;
    Sum own[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      own[i] = first + i < length ? (Sum)input[first + i] : identity;
      if (i > 0) own[i] = fold(own[i - 1], own[i]);
    }
    Sum before = identity, all = own[ITEMS - 1];
#pragma unroll
    for (int mask = 1; mask < 32; mask *= 2) {
      const Sum others = from_lane_xor(all, mask);
      if (thread & mask) before = fold(others, before);
      all = fold(all, others);
    }
    Sum before_warp = carried;
    if constexpr (THREADS == 32) {
      carried = fold(carried, all);
    } else {
      SHARED Sum totals[THREADS / 32];
      if (thread % 32 == 0) totals[thread / 32] = all;
      __syncthreads();
      for (int warp = 0; warp < THREADS / 32; ++warp) {
        if (warp == thread / 32) before_warp = carried;
        carried = fold(carried, totals[warp]);
      }
      __syncthreads();
    }
    before = fold(before_warp, before);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      if (first + i < length) output[first + i] = fold(before, own[i]);
    }
  }
}
