// Joins the results of the blocks that shared out one query's keys. Each left its sums, their base and the
// total of its weights. A block takes one query; a thread four columns of every PARTS-th split.

constexpr int PARTS = THREADS / ACROSS;

KERNEL(kilnrt_join_splits, THREADS) {
  const int column = fn_min<int>(threadIdx.x % ACROSS * 4, VALUE_DIM - 4);
  const unsigned head = blockIdx.x / (unsigned)QUERIES;
  float top = MINUS_INFINITY, sums[5] = {};  // the last is the total
  const auto raise = [&](float peak) {
    const float base = peak == MINUS_INFINITY ? 0 : peak;
    const float shrink = exp2_of((top - base) * UNIT);
    top = peak;
#pragma unroll
    for (int i = 0; i < 5; ++i) sums[i] *= shrink;
    return base;
  };
  let_next_kernel_start();
  wait_for_inputs();
#pragma unroll 4
  for (int split = threadIdx.x / ACROSS; split < SPLITS; split += PARTS) {
    const float* from = split_at(p, blockIdx.x, split);
    const auto part = load_pack<4>(from + column);
    const auto top_and_total = load_pack<2>(from + VALUE_DIM);
    const float share = exp2_of((top_and_total[0] - raise(fmaxf(top, top_and_total[0]))) * UNIT);
#pragma unroll
    for (int i = 0; i < 5; ++i) sums[i] += share * (i < 4 ? part[i] : top_and_total[1]);
  }
  float peak = top;
  fold_across<PARTS, ACROSS, THREADS, 1>(&peak, [](float a, float b) { return fmaxf(a, b); });
  raise(peak);
  fold_across<PARTS, ACROSS, THREADS, 5>(sums, [](float a, float b) { return a + b; });
  if (threadIdx.x >= VALUE_DIM / 4) return;
  const float share = share_of(p, sums[4]);
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] *= share;
  store_pack<4>(
      out_row(p, head / (unsigned)HEADS, head % (unsigned)HEADS, blockIdx.x % (unsigned)QUERIES) + column,
      sums);
}
