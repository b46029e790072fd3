// GEMM and implicit-GEMM convolution on Hopper's tensor cores, with any epilogue.
//
// One thread feeds a ring of STAGES tiles through TMA. WARPGROUPS multiply: they share a tile by rows, or,
// with PING_PONG, take tiles in turn so that one's epilogue hides behind the other's products. With
// FINISHERS, that many other threads run the epilogue. With SPLIT, the blocks of a cluster each take a part
// of K for one tile; with PAIR, two blocks share their loads of the weights. With KEEPS_WEIGHTS, all of a
// block's tiles have the same columns, and only the first loads them.
// The generator defines the constants, `multiply`, the bias and the epilogue.

#if SPLIT * PAIR > 1
#define CLUSTER __cluster_dims__(CLUSTER_SIZE, 1, 1)
#else
#define CLUSTER
#endif

extern "C" __global__ void CLUSTER __launch_bounds__(BLOCK_THREADS, RESIDENTS)
    kilnrt_gemm(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  const Shared shared{(unsigned)__cvta_generic_to_shared(memory)};
  char* const exchange = memory + OPERAND_BYTES;
  const int warpgroup = __shfl_sync(0xffffffff, threadIdx.x / 128, 0);
  if (threadIdx.x == 128 * WARPGROUPS) {
    prefetch_map(p.map0);
    prefetch_map(p.map1);
    for (int i = 0; i < STAGES; ++i) {
      barrier_init(shared.filled(i), 1);
      barrier_init(shared.emptied(i), 4 * SHARERS * PAIR);
    }
    barrier_init(shared.turn(0), FINISHERS > 0 ? 4 * WARPGROUPS : 4);
    barrier_init(shared.turn(1), FINISHERS > 0 ? FINISHERS / 32 : 4);
    publish_barriers();
  }
  __syncthreads();
  if (CLUSTER_SIZE > 1) cluster_arrive_relaxed();  // no block may be sent anything before it has started
  if (PAIR > 1) cluster_wait();
  if (!CONSTANT_WEIGHTS) wait_for_inputs();
  const int rank = blockIdx.x % SPLIT;
  const int first_step = rank * STEPS / SPLIT;
  const int steps = (rank + 1) * STEPS / SPLIT - first_step;
  if (warpgroup >= WARPGROUPS) {
    // Where whole warpgroups are there beside those that multiply, they hand over their registers.
    if (BLOCK_THREADS == 384) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (BLOCK_THREADS == 512) asm volatile("setmaxnreg.dec.sync.aligned.u32 88;");
    const bool feeds = threadIdx.x == 128 * WARPGROUPS;
    if (feeds) feed_early(p, shared, first_step, steps);
    // Under racecheck no thread leaves this wait until all are in it, so it precedes any wait for the
    // warpgroups.
    if (SPLIT > 1) __syncwarp(), cluster_wait();
    if (feeds) feed(p, shared, first_step, steps);
    if (SPLIT > 1) __syncwarp(), cluster_arrive_relaxed();
#if FINISHERS > 0
    const int finisher = threadIdx.x - (BLOCK_THREADS - FINISHERS);
    if (finisher >= 0) finish_handed_tiles(p, shared, exchange, finisher);
#endif
  } else {
    if (BLOCK_THREADS == 384) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    if (BLOCK_THREADS == 512) asm volatile("setmaxnreg.inc.sync.aligned.u32 168;");
#if SPLIT > 1
    run_split_tile(p, shared, exchange, warpgroup, steps);
#elif FINISHERS > 0
    hand_over_tiles(p, shared, exchange, warpgroup);
#elif DIRECT
    run_direct_tiles(p, shared, warpgroup);
#else
    run_tiles(p, shared, exchange, warpgroup);
#endif
  }
}
