// A product with so few rows that reading the weights is all its cost, with any epilogue.
//
// Weights go from memory straight to registers, where narrow ones are unpacked. They are the left operand
// of the tensor cores, which then take 16 columns and 8 rows at once. A block takes tiles of columns in turn;
// its WARPS share out the depth, and pool their sums. The order of the depth is free if both operands agree,
// so each lane takes a whole run of each. A batch is the AHEAD runs of a column that a lane has on their way.
// The generator defines the constants, the addresses and the epilogue.

constexpr int THREADS = 32 * WARPS;
constexpr int BATCH_RUNS = AHEAD * WARPS * 4;
constexpr int BATCHES = (RUNS + BATCH_RUNS - 1) / BATCH_RUNS;  // of a tile
constexpr int TILES = (COLUMNS + TILE_N - 1) / TILE_N;

// Of this block's batches, counted over all its tiles.
DEVICE int first_column(unsigned batch) { return (blockIdx.x + batch / BATCHES * gridDim.x) * TILE_N; }
DEVICE int own_run(unsigned batch, int i) {
  return batch % BATCHES * BATCH_RUNS + i * WARPS * 4 + threadIdx.x / 32 * 4 + threadIdx.x % 4;
}
DEVICE bool is_run(int run) { return RUNS % BATCH_RUNS == 0 || run < RUNS; }

DEVICE void load_runs(const Params& p, Run (&runs)[TILE_N / 8], int batch, int i) {
#pragma unroll
  for (int j = 0; j < TILE_N / 8; ++j) {
    const int column = first_column(batch) + 8 * j + threadIdx.x % 32 / 4;
    runs[j].load(p, column, own_run(batch, i), column < COLUMNS && is_run(own_run(batch, i)));
  }
}

DEVICE void prefetch_batch(const Params& p, unsigned batch, int line) {
  const int column = first_column(batch) + line;
  const int run = batch % BATCHES * BATCH_RUNS;
  if (column < COLUMNS) prefetch(run_address(p, column, run), 16 * fn_min(BATCH_RUNS, RUNS - run));
}

// Each block fetches a share for all.
template <typename T>
DEVICE void prefetch_parameters(const T* first) {
  constexpr i64 BYTES = (i64)GROUPS * COLUMNS * sizeof(T) / 16 * 16;
  constexpr int PIECE = 1024;
  const i64 at = ((i64)threadIdx.x * gridDim.x + blockIdx.x) * PIECE;
  if (BYTES <= 4 << 20 && at < BYTES) prefetch((const char*)first + at, (int)fn_min<i64>(PIECE, BYTES - at));
}

using Sums = Sum[TILE_N / 16][TILE_M / 8][4];

DEVICE void multiply_runs(const Params& p, Sums& sums, const Run (&runs)[TILE_N / 8], int run) {
  Pack<Element, RUN> inputs[TILE_M / 8];
#pragma unroll
  for (int y = 0; y < TILE_M / 8; ++y) {
    const int row = 8 * y + threadIdx.x % 32 / 4;
    inputs[y] = load_pack<RUN>(INPUT + row * (i64)INPUT_PITCH + run * RUN, row < ROWS && is_run(run));
  }
#pragma unroll
  for (int k = 0; k < WORDS; k += 2) {
#pragma unroll
    for (int x = 0; x < TILE_N / 16; ++x) {
      const Run &upper = runs[2 * x], &lower = runs[2 * x + 1];
      const unsigned weights[] = {upper.word(k), lower.word(k), upper.word(k + 1), lower.word(k + 1)};
#pragma unroll
      for (int y = 0; y < TILE_M / 8; ++y)
        multiply_fragments<Element>(sums[x][y], weights, inputs[y].words[k], inputs[y].words[k + 1]);
    }
  }
}

// Calls `visit` with each run of WIDTH results that this thread finishes.
constexpr int ITEMS = (TILE_M * TILE_N / WIDTH + THREADS - 1) / THREADS;
template <typename Visit>
DEVICE void for_each_result(const Params& p, int column, Visit visit) {
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    const int cell = (item * THREADS + threadIdx.x) * WIDTH;
    if (cell / TILE_N < ROWS && column + cell % TILE_N < COLUMNS) visit(item, cell / TILE_N, cell % TILE_N);
  }
}

DEVICE void finish_tile(const Params& p, const Sums& sums, int column, const Operands (&operands)[ITEMS]) {
  SHARED Sum partial[WARPS][TILE_M][TILE_N + 4];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < TILE_M * TILE_N / 32; ++i) {
    const int x = i / 4 / (TILE_M / 8), y = i / 4 % (TILE_M / 8);
    partial[threadIdx.x / 32][8 * y + threadIdx.x % 4 * 2 + i % 2][16 * x + i / 2 % 2 * 8 + threadIdx.x % 32 / 4] =
        sums[x][y][i % 4];
  }
  __syncthreads();
  for_each_result(p, column, [&](int item, int y, int x) {
    Sum totals[WIDTH];
#pragma unroll
    for (int l = 0; l < WIDTH; ++l) {
      totals[l] = BIAS(column + x + l);
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) totals[l] += partial[warp][y][x + l];
    }
    run_epilogue(p, y, column + x, make_pack<Result, WIDTH>(totals), operands[item]);
  });
}

KERNEL(kilnrt_few_rows, THREADS, RESIDENTS) {
  const int batches = (TILES - blockIdx.x + gridDim.x - 1) / gridDim.x * BATCHES;
  // Constant weights do not depend on the kernel before, so the first are on their way while it finishes.
  if (!CONSTANT_WEIGHTS) wait_for_inputs();
  Run runs[AHEAD][TILE_N / 8];
#pragma unroll
  for (int i = 0; i < AHEAD; ++i) load_runs(p, runs[i], 0, i);
  for (int i = threadIdx.x; i < PREFETCHED * TILE_N; i += THREADS) prefetch_batch(p, 1 + i / TILE_N, i % TILE_N);
  if (HAS_SCALE) prefetch_parameters(SCALES);
  if (HAS_ZERO || HAS_OFFSET) prefetch_parameters(SHIFTS);
  if (CONSTANT_WEIGHTS) wait_for_inputs();
#pragma unroll 1
  for (int batch = 0; batch < batches;) {
    const int column = first_column(batch);
    Operands operands[ITEMS];
    for_each_result(p, column, [&](int item, int y, int x) { fetch_operands(p, y, column + x, operands[item]); });
    Sums sums = {};
#pragma unroll 1
    for (int step = 0; step < BATCHES; ++step, ++batch) {
      // Any sooner, and this kernel's weights would push the next one's out of the cache again.
      if (batch == fn_max(batches - LAST_BATCHES, 0)) let_next_kernel_start();
      if (threadIdx.x < TILE_N && PREFETCHED > 0) prefetch_batch(p, batch + 1 + PREFETCHED, threadIdx.x);
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) multiply_runs(p, sums, runs[i], own_run(batch, i));
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) load_runs(p, runs[i], batch + 1, i);
    }
    finish_tile(p, sums, column, operands);
  }
}
