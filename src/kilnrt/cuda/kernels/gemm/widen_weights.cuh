// Writes narrow weights out as Element, for a product with too many rows for few_rows.cuh.

KERNEL(kilnrt_widen, THREADS) {
  let_next_kernel_start();
  wait_for_inputs();
  const i64 at = (i64)BLOCK * THREADS + threadIdx.x;
  if (at >= (i64)COLUMNS * RUNS) return;
  Run run = {};
  run.load(p, at / RUNS, at % RUNS);
  Pack<unsigned, WORDS> wide;
#pragma unroll
  for (int i = 0; i < WORDS; ++i) wide.words[i] = run.word(i);
  ((Pack<unsigned, WORDS>*)WIDE)[at] = wide;
}
