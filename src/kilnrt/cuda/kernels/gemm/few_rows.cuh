// A product with so few rows that reading the weights is all its cost, with any epilogue.
//
// A block takes tiles of columns in turn. Its WARPS share out the depth, and pool their sums. In each step
// a warp takes a cache line of each column, from a ring of STAGES that it fills for itself across the ends of
// tiles. The weights are the left operand of the tensor cores, which then take 16 columns and 8 rows at once.
// The order of the depth is free if both operands agree, so each lane takes whole runs of both.
// The generator defines the constants, the addresses and the epilogue.

constexpr int THREADS = 32 * WARPS;
constexpr int LINE = 8;  // runs
constexpr int TILES = (COLUMNS + TILE_N - 1) / TILE_N;
constexpr int OWN_COLUMNS = TILE_N / 8;  // of a lane

using Stage = Bits[TILE_N][LINE];
using Sums = Sum[TILE_N / 16][TILE_M / 8][4];

// Steps are counted over all the tiles of this block.
DEVICE int first_column(unsigned step) { return (blockIdx.x + step / STEPS * gridDim.x) * TILE_N; }
DEVICE int first_run(unsigned step) { return (step % STEPS * WARPS + threadIdx.x / 32) * LINE; }
DEVICE bool is_run(int run) { return RUNS % (WARPS * LINE) == 0 || run < RUNS; }

// Odd columns have their halves swapped, so that a warp reads from all the banks.
DEVICE Bits& cell(Stage& stage, int x, int run) { return stage[x][run ^ x % 2 * 4]; }

DEVICE void start_step(const Params& p, Stage& stage, int step) {
  const int run = first_run(step) + threadIdx.x % LINE;
#pragma unroll
  for (int i = 0; i < TILE_N; i += 32 / LINE) {
    const int x = i + threadIdx.x % 32 / LINE;
    const bool exists = first_column(step) + x < COLUMNS && is_run(run);
    start_copy(&cell(stage, x, threadIdx.x % LINE),
               exists ? run_address(p, first_column(step) + x, run) : run_address(p, 0, 0), exists);
  }
  end_group_of_copies();
}

DEVICE void load_parameters(const Params& p, Run (&runs)[2][OWN_COLUMNS], int step, int half) {
#pragma unroll
  for (int i = 0; i < OWN_COLUMNS; ++i) {
    const int column = first_column(step) + 8 * i + threadIdx.x % 32 / 4;
    const int run = first_run(step) + 4 * half + threadIdx.x % 4;
    runs[half][i].load_parameters(p, column, run, column < COLUMNS && is_run(run));
  }
}

// Each block fetches a share for all.
template <typename T>
DEVICE void prefetch_parameters(const T* first) {
  constexpr i64 BYTES = (i64)GROUPS * COLUMNS * sizeof(T) / 16 * 16;
  constexpr int PIECE = 1024;
  const i64 at = ((i64)threadIdx.x * gridDim.x + blockIdx.x) * PIECE;
  if (BYTES <= 4 << 20 && at < BYTES) prefetch((const char*)first + at, (int)fn_min<i64>(PIECE, BYTES - at));
}

DEVICE void multiply_runs(const Params& p, Sums& sums, const Run (&runs)[OWN_COLUMNS], int run) {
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
    partial[threadIdx.x / 32][8 * y + threadIdx.x % 4 * 2 + i % 2]
           [16 * x + i / 2 % 2 * 8 + threadIdx.x % 32 / 4] = sums[x][y][i % 4];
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

KERNEL(kilnrt_few_rows, THREADS, 2 * RESIDENTS) {
  SIZED_AT_LAUNCH(Stage, rings);
  Stage* const ring = rings + threadIdx.x / 32 * STAGES;
  const int steps = (TILES - blockIdx.x + gridDim.x - 1) / gridDim.x * STEPS;
  // Constant weights do not depend on the kernel before, so the ring fills while it finishes.
  if (!CONSTANT_WEIGHTS) wait_for_inputs();
  Run runs[2][OWN_COLUMNS];
  load_parameters(p, runs, 0, 0);
  load_parameters(p, runs, 0, 1);
  if (HAS_SCALE) prefetch_parameters(SCALES);
  if (HAS_ZERO || HAS_OFFSET) prefetch_parameters(SHIFTS);
#pragma unroll 1
  for (int step = 0; step < STAGES; ++step) start_step(p, ring[step], step);
  if (CONSTANT_WEIGHTS) wait_for_inputs();
#pragma unroll 1
  for (int step = 0; step < steps;) {
    const int column = first_column(step);
    Operands operands[ITEMS];
    for_each_result(p, column,
                    [&](int item, int y, int x) { fetch_operands(p, y, column + x, operands[item]); });
    Sums sums = {};
#pragma unroll 1
    for (int i = 0; i < STEPS; ++i, ++step) {
      // The next product's ring is to fill when the memory would otherwise be idle.
      if (step == fn_max(steps - STAGES, 0)) let_next_kernel_start();
      Stage& stage = ring[(unsigned)step % STAGES];
      wait_for_groups<STAGES - 1>();
      __syncwarp();
#pragma unroll
      for (int j = 0; j < 2 * OWN_COLUMNS; ++j)
        runs[j % 2][j / 2].bits = cell(stage, j / 2 * 8 + threadIdx.x % 32 / 4, j % 2 * 4 + threadIdx.x % 4);
      __syncwarp();
      start_step(p, stage, step + STAGES);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        multiply_runs(p, sums, runs[half], first_run(step) + 4 * half + threadIdx.x % 4);
        load_parameters(p, runs, step + 1, half);
      }
    }
    finish_tile(p, sums, column, operands);
  }
  wait_for_copies();
}
