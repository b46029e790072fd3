// A product with so few rows that reading the weights is all its cost, with any epilogue.
//
// A block takes neighbouring tiles of columns in turn, and its WARPS share out the depth. In each step a warp
// takes a cache line of each column, with its scales, from a ring of STAGES that it fills for itself across
// the ends of tiles. The warps meet only to pool their sums, for as many tiles at once as there is room. The
// weights are the left operand of the tensor cores, which then take 16 columns and 8 rows at once. The order
// of the depth is free if both operands agree, so each lane takes whole runs of both. The generator defines
// the constants, the addresses and the epilogue.

constexpr int LINE = 8;                  // runs
constexpr int OWN_COLUMNS = TILE_N / 8;  // of a lane
constexpr int GROUP_RUNS = RUNS / GROUPS;

struct Stage {
  Bits bits[TILE_N][LINE];
#if HAS_SCALE
  Scale scales[LINE_GROUPS][TILE_N];
#endif
#if HAS_ZERO || HAS_OFFSET
  Shift shifts[LINE_GROUPS][TILE_N];
#endif

  // Odd columns have their halves swapped, so that a warp reads from all the banks.
  DEVICE Bits& cell(int x, int run) { return bits[x][run ^ x % 2 * 4]; }
};

using Sums = Sum[TILE_N / 16][TILE_M / 8][4];
using Inputs = Pack<Element, RUN>[TILE_M / 8];

DEVICE int first_run(int step) { return (step * WARPS + threadIdx.x / 32) * LINE; }
DEVICE bool is_run(int run) { return RUNS % (WARPS * LINE) == 0 || run < RUNS; }
DEVICE bool is_column(int column) { return COLUMNS % TILE_N == 0 || column < COLUMNS; }

template <typename T>
DEVICE void copy_parameters(T (&to)[LINE_GROUPS][TILE_N], const T* from, int group, int column) {
  constexpr bool IS_ALIGNED = COLUMNS * sizeof(T) % 16 == 0;
  constexpr int PIECE = IS_ALIGNED ? 16 / sizeof(T) : 1;
#pragma unroll
  for (int first = 0; first < LINE_GROUPS * TILE_N; first += 32 * PIECE) {
    const unsigned i = first + threadIdx.x % 32 * PIECE, y = i / TILE_N, x = i % TILE_N;
    if (y >= LINE_GROUPS) break;
    const bool exists = group + y < GROUPS && is_column(column + x);
    const T* source = from + (group + y) * (i64)COLUMNS + column + x;
    if (IS_ALIGNED) start_passing_copy(&to[y][x], source, exists);
    if (!IS_ALIGNED) to[y][x] = exists ? *source : T{};
  }
}

// Goes through all the steps of the block's tiles, ahead of their use.
struct Reader {
  int number, step, column;
  const Bits* weights;

  DEVICE void open(const Params& p, const Tiles& tiles, int at) {
    number = at, step = 0;
    if (number >= tiles.end) return;
    const Tile tile = tiles.at(p, number);
    column = tile.column;
    weights = run_address(p, column, 0) + tile.matrix * (i64)MATRIX_PITCH;
  }

  DEVICE void copy(const Params& p, const Tiles& tiles, Stage& stage) {
    if (number < tiles.end) {
      const int lane = threadIdx.x % 32, run = first_run(step) + lane % LINE;
      const Bits* own = weights + lane / LINE * (i64)COLUMN_PITCH + run;
#pragma unroll
      for (int x = 0; x < TILE_N; x += 32 / LINE) {
        start_passing_copy(&stage.cell(x + lane / LINE, lane % LINE), own + x * (i64)COLUMN_PITCH,
                           is_column(column + x + lane / LINE) && is_run(run));
      }
#if HAS_SCALE
      copy_parameters(stage.scales, SCALES, (unsigned)first_run(step) / GROUP_RUNS, column);
#endif
#if HAS_ZERO || HAS_OFFSET
      copy_parameters(stage.shifts, SHIFTS, (unsigned)first_run(step) / GROUP_RUNS, column);
#endif
      if (++step == STEPS) open(p, tiles, number + 1);
    }
    end_group_of_copies();
  }
};

DEVICE void take_runs(Run (&runs)[OWN_COLUMNS], Stage& stage, int step, int half) {
  const int run = 4 * half + threadIdx.x % 4;
  const unsigned first = first_run(step);
  const int group = LINE_GROUPS == 1         ? 0
                    : LINE % GROUP_RUNS == 0 ? run / GROUP_RUNS
                                             : (first + run) / GROUP_RUNS - first / GROUP_RUNS;
#pragma unroll
  for (int i = 0; i < OWN_COLUMNS; ++i) {
    const int x = 8 * i + threadIdx.x % 32 / 4;
    runs[i] = {stage.cell(x, run)};
#if HAS_SCALE
    runs[i].scale = stage.scales[group][x];
#endif
#if HAS_ZERO || HAS_OFFSET
    runs[i].shift = stage.shifts[group][x];
#endif
  }
}

DEVICE void load_inputs(const Params& p, Inputs& inputs, const Tile& tile, int step, int half) {
  const int run = first_run(step) + 4 * half + threadIdx.x % 4;
#pragma unroll
  for (int y = 0; y < TILE_M / 8; ++y) {
    // Other rows may hold anything, as their sums are left unused.
    const int row = 8 * y + threadIdx.x % 32 / 4;
    if (row < tile.rows)
      inputs[y] = load_pack<RUN>(INPUT + (tile.row + row) * (i64)INPUT_PITCH + run * RUN, is_run(run));
  }
}

DEVICE void multiply_runs(Sums& sums, const Run (&runs)[OWN_COLUMNS], const Inputs& inputs) {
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

// For four-bit weights whose four runs in a quad share one scale. The tensor cores take the levels as they
// are, and the scale is applied to their sums, which saves half the unpacking.
DEVICE void multiply_levels(Sums& sums, const Run (&runs)[OWN_COLUMNS], const Inputs& inputs) {
#if SCALES_SUMS
  const unsigned one = pair_of(Element{}, 1, 1), ones[] = {one, one, one, one};
  float totals[4] = {}, products[TILE_N / 16][4] = {};
#pragma unroll
  for (int k = 0; k < WORDS; k += 2) {
    multiply_fragments<Element>(totals, ones, inputs[0].words[k], inputs[0].words[k + 1]);
#pragma unroll
    for (int x = 0; x < TILE_N / 16; ++x) {
      const Run &upper = runs[2 * x], &lower = runs[2 * x + 1];
      const unsigned levels[] = {upper.levels(k), lower.levels(k), upper.levels(k + 1), lower.levels(k + 1)};
      multiply_fragments<Element>(products[x], levels, inputs[0].words[k], inputs[0].words[k + 1]);
    }
  }
#pragma unroll
  for (int i = 0; i < TILE_N / 4; ++i) {
    const Run& run = runs[i / 2];
    const float zero = UNITS_FROM + 8 + (HAS_ZERO ? (float)widen(run.shift) : 0);
    float& sum = sums[i / 4][0][i % 4];
    sum = fmaf(fmaf(-zero, totals[i % 2], products[i / 4][i % 4]), widen(run.scale), sum);
    if (HAS_OFFSET) sum = fmaf(totals[i % 2], widen(run.shift), sum);
  }
#endif
}

// Levels are larger than the weights, and all positive, so their sums may overflow or give NaN where eager's
// do not. The warp then does its share of the tile again.
DEVICE void mend_sums(const Params& p, Sums& sums, const Tile& tile) {
  float all = 0;
#pragma unroll
  for (int i = 0; i < TILE_N / 4; ++i) all += sums[i / 4][0][i % 4];
  if (__all_sync(0xffffffff, all - all == 0)) return;
#pragma unroll
  for (int i = 0; i < TILE_N / 4; ++i) sums[i / 4][0][i % 4] = 0;
#pragma unroll 1
  for (int half = 0; half < 2 * STEPS; ++half) {
    Inputs inputs = {};
    load_inputs(p, inputs, tile, half / 2, half % 2);
    const int run = first_run(half / 2) + half % 2 * 4 + threadIdx.x % 4;
    Run runs[OWN_COLUMNS] = {};
#pragma unroll
    for (int i = 0; i < OWN_COLUMNS; ++i) {
      const int column = tile.column + 8 * i + threadIdx.x % 32 / 4;
      if (is_column(column) && is_run(run)) runs[i].load(p, column, run);
    }
    multiply_runs(sums, runs, inputs);
  }
}

// The sums of a warp, for the rows of one tile after another. Each row has spare cells at its end.
using Pool = Sum[TILE_M][TILE_N + 4];

DEVICE void add_to_pool(Pool& pool, const Sums (&sums)[2], int first_row, int rows) {
#pragma unroll
  for (int i = 0; i < TILE_M * TILE_N / 32; ++i) {
    const int x = i / 4 / (TILE_M / 8), y = i / 4 % (TILE_M / 8);
    const int row = 8 * y + threadIdx.x % 4 * 2 + i % 2,
              column = 16 * x + i / 2 % 2 * 8 + threadIdx.x % 32 / 4;
    if (row < rows)
      pool[first_row + row][column] = sums[0][x][y][i % 4] + (TILE_M == 8 ? sums[1][x][y][i % 4] : 0);
  }
}

// Calls `visit` with each run of WIDTH results that this thread finishes in the round from tile `first` on.
constexpr int ITEMS = (TILE_M * TILE_N / WIDTH + THREADS - 1) / THREADS;
template <typename Visit>
DEVICE void for_each_result(const Params& p, const Tiles& tiles, int first, Visit visit) {
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    const unsigned cell = (item * THREADS + threadIdx.x) * WIDTH, y = cell / TILE_N, x = cell % TILE_N;
    const int turn = y / tiles.tallest, row = y % tiles.tallest, number = first + turn;
    if (turn >= TILE_M / tiles.tallest || number >= tiles.end) continue;
    const Tile tile = tiles.at(p, number);
    if (row < tile.rows && is_column(tile.column + x)) visit(item, y, x, tile.row + row, tile.column + x);
  }
}

KERNEL(kilnrt_few_rows, THREADS, 2 * RESIDENTS) {
  SIZED_AT_LAUNCH(Stage, rings);
  SHARED Pool pools[WARPS];
  Stage* const ring = rings + threadIdx.x / 32 * STAGES;
  // Constant weights do not depend on the kernel before, so the ring fills while it finishes. Groups are
  // known by then if an earlier product had the same: that one let nothing start until it had them.
  if (!READS_AHEAD) wait_for_inputs();
  const Tiles tiles(p);
  Reader reader;
  reader.open(p, tiles, tiles.first);
#pragma unroll 1
  for (int i = 0; i < STAGES; ++i) reader.copy(p, tiles, ring[i]);
  let_next_kernel_start();
  if (READS_AHEAD) wait_for_inputs();
  constexpr bool HOLDS_BOTH = sizeof(Inputs) <= 64;
  Inputs inputs[2] = {};
  int slot = 0;
#pragma unroll 1
  for (int number = tiles.first; number < tiles.end;) {
    const int first = number;
    Operands operands[ITEMS];
    for_each_result(p, tiles, first, [&](int item, int, int, int row, int column) {
      fetch_operands(p, row, column, operands[item]);
    });
#pragma unroll 1
    for (int y = 0; y + tiles.tallest <= TILE_M && number < tiles.end; y += tiles.tallest, ++number) {
      const Tile tile = tiles.at(p, number);
      Sums sums[2] = {};  // with eight rows, one chain of products would wait for itself
#pragma unroll 1
      for (int step = 0; step < STEPS; ++step) {
        if (HOLDS_BOTH) load_inputs(p, inputs[0], tile, step, 0), load_inputs(p, inputs[1], tile, step, 1);
        Run runs[2][OWN_COLUMNS];
        wait_for_groups<STAGES - 1>();
        __syncwarp();
        take_runs(runs[0], ring[slot], step, 0), take_runs(runs[1], ring[slot], step, 1);
        __syncwarp();
        reader.copy(p, tiles, ring[slot]);
        slot = slot + 1 == STAGES ? 0 : slot + 1;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (!HOLDS_BOTH) load_inputs(p, inputs[0], tile, step, half);
          if (SCALES_SUMS) {
            multiply_levels(sums[0], runs[half], inputs[half]);
          } else {
            multiply_runs(sums[TILE_M == 8 ? half : 0], runs[half], inputs[HOLDS_BOTH ? half : 0]);
          }
        }
      }
      if (SCALES_SUMS) mend_sums(p, sums[0], tile);
      add_to_pool(pools[threadIdx.x / 32], sums, y, tile.rows);
    }
    __syncthreads();
    for_each_result(p, tiles, first, [&](int item, int y, int x, int row, int column) {
      Sum totals[WIDTH];
#pragma unroll
      for (int l = 0; l < WIDTH; ++l) {
        totals[l] = BIAS(column + l);
#pragma unroll
        for (int warp = 0; warp < WARPS; ++warp) totals[l] += pools[warp][y][x + l];
      }
      run_epilogue(p, row, column, make_pack<Result, WIDTH>(totals), operands[item]);
    });
    if (number < tiles.end) __syncthreads();
  }
}
