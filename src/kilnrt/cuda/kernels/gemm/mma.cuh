// GEMM and implicit-GEMM convolution with the instructions of Ampere, with any epilogue.
//
// A block takes one tile. Its threads copy runs of 16 bytes into a ring of STAGES, and the depth is one
// sequence of runs through all the taps, so few channels waste nothing. The warps divide the tile into
// WARPS_M by WARPS_N parts, and each stage into SLICES, whose sums are pooled at the end.
// The generator defines the constants, the addresses, the bias and the epilogue.

constexpr int THREADS = 32 * WARPS_M * WARPS_N * SLICES;
constexpr int WARP_M = TILE_M / WARPS_M, WARP_N = TILE_N / WARPS_N;
constexpr int RUN = 16 / sizeof(Element);
constexpr int TAP_RUNS = CHANNELS / RUN;
constexpr int RUNS = TAPS_Z * TAPS_Y * TAPS_X * TAP_RUNS;
constexpr int STEPS = (RUNS + ROW_RUNS - 1) / ROW_RUNS;
constexpr int PASS = THREADS / ROW_RUNS;  // the rows that the block copies at once

using Run = Pack<Element, RUN>;
using Stage = Run[TILE_M + TILE_N][ROW_RUNS];
using Sums = Sum[WARP_M / 16][WARP_N / 8][4];

// Any eight rows in a row keep one run in eight different places of the banks.
DEVICE Run* cell(Stage& stage, unsigned row, unsigned run) {
  return &stage[row][run ^ (ROW_RUNS == 4 ? row / 2 % 4 : row % 8)];
}

// A thread copies the same run of the same rows in every stage.
struct Feeder {
  struct Window {
    i64 corner;  // which may lie in the padding
    int z, y, x;
    bool exists;
  };
  static constexpr int OWN_ROWS = (TILE_M + PASS - 1) / PASS;
  Window windows[OWN_ROWS];
  int column;

  DEVICE Feeder(const Params& p, Tile tile) : column(tile.column + threadIdx.x / ROW_RUNS) {
    const int first_channel = GROUPS > 1 ? (unsigned)tile.column / (COLUMNS / GROUPS) * CHANNELS : 0;
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) {
      Window& w = windows[i];
      const unsigned place = tile.place + i * PASS + threadIdx.x / ROW_RUNS;
      const unsigned line = place / (unsigned)OUT_X, plane = line / (unsigned)OUT_Y;
      w.x = (int)(place % (unsigned)OUT_X) * STRIDE_X - BEFORE_X;
      w.y = (int)(line % (unsigned)OUT_Y) * STRIDE_Y - BEFORE_Y;
      w.z = (int)(plane % (unsigned)OUT_Z) * STRIDE_Z - BEFORE_Z;
      const i64 image = plane / (unsigned)OUT_Z;
      const i64 pixel = WINDOW_AXES > 0 ? ((image * IN_Z + w.z) * IN_Y + w.y) * IN_X + w.x : place;
      w.corner = pixel * INPUT_PITCH + first_channel;
      w.exists = place < PLACES;
    }
  }

  DEVICE void start(const Params& p, Stage& stage, int step) const {
    const unsigned own_run = threadIdx.x % ROW_RUNS, own_row = threadIdx.x / ROW_RUNS;
    const unsigned run = step * ROW_RUNS + own_run;
    const bool is_run = RUNS % ROW_RUNS == 0 || run < RUNS;
    const unsigned tap = RUNS == TAP_RUNS ? 0 : run / TAP_RUNS;
    const int dx = tap % TAPS_X * DILATION_X, dy = tap / TAPS_X % TAPS_Y * DILATION_Y;
    const int dz = tap / (TAPS_X * TAPS_Y) * DILATION_Z;
    const i64 shift = (((i64)dz * IN_Y + dy) * IN_X + dx) * INPUT_PITCH + (run - tap * TAP_RUNS) * RUN;
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) {
      const Window& w = windows[i];
      const bool is_inside =
          WINDOW_AXES == 0 || ((unsigned)(w.x + dx) < IN_X && (unsigned)(w.y + dy) < IN_Y &&
                               (WINDOW_AXES < 3 || (unsigned)(w.z + dz) < IN_Z));
      const bool exists = is_run && w.exists && is_inside;
      if (TILE_M % PASS == 0 || i * PASS + own_row < TILE_M)
        start_copy(cell(stage, i * PASS + own_row, own_run), INPUT + (exists ? w.corner + shift : 0), exists);
    }
#pragma unroll
    for (int i = 0; i < TILE_N; i += PASS) {
      const bool exists = is_run && (COLUMNS % TILE_N == 0 || column + i < COLUMNS);
      if (TILE_N % PASS == 0 || i + own_row < TILE_N) {
        start_copy(cell(stage, TILE_M + i + own_row, own_run),
                   WEIGHTS + (exists ? (i64)(column + i) * WEIGHT_PITCH + run * RUN : 0), exists);
      }
    }
  }
};

// Sixteen rows, two runs deep.
DEVICE void load_operand(unsigned (&words)[4], Stage& stage, int row, int run) {
  load_fragment(words, cell(stage, row + threadIdx.x % 16, run + threadIdx.x % 32 / 16));
  if constexpr (sizeof(Element) == 4) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = to_tf32(words[i]);
  }
}

DEVICE void multiply_stage(Sums& sums, Stage& stage, int row, int column, int slice) {
#pragma unroll
  for (int k = 0; k < ROW_RUNS / SLICES; k += 2) {
    const int run = slice * (ROW_RUNS / SLICES) + k;
    unsigned a[WARP_M / 16][4], b[WARP_N / 16][4];
#pragma unroll
    for (int y = 0; y < WARP_M / 16; ++y) load_operand(a[y], stage, row + 16 * y, run);
#pragma unroll
    for (int x = 0; x < WARP_N / 16; ++x) load_operand(b[x], stage, TILE_M + column + 16 * x, run);
#pragma unroll
    for (int i = 0; i < WARP_M / 16 * (WARP_N / 8); ++i) {
      const int y = i / (WARP_N / 8), x = i % (WARP_N / 8);
      multiply_fragments<Element>(sums[y][x], a[y], b[x / 2][x % 2], b[x / 2][x % 2 + 2]);
    }
  }
}

template <typename Visit>
DEVICE void for_each_sum(Visit visit) {
#pragma unroll
  for (int i = 0; i < WARP_M * WARP_N / 32; ++i) visit(i / 4 / (WARP_N / 8), i / 4 % (WARP_N / 8), i % 4);
}

KERNEL(kilnrt_mma, THREADS, RESIDENTS) {
  SIZED_AT_LAUNCH(Stage, ring);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int row = warp % WARPS_M * WARP_M, column = warp / WARPS_M % WARPS_N * WARP_N;
  const int slice = SLICES > 1 ? warp / (WARPS_M * WARPS_N) : 0;
  const Tile tile = tile_at(p, blockIdx.x);
  const Feeder feeder(p, tile);
  wait_for_inputs();
  let_next_kernel_start();
#pragma unroll
  for (int step = 0; step < STAGES - 1; ++step) {
    if (step < STEPS) feeder.start(p, ring[step], step);
    end_group_of_copies();
  }
  Sums sums = {};
  if (HAS_BIAS && slice == 0) {
    for_each_sum([&](int y, int x, int i) {
      sums[y][x][i] = widen(bias_pair(p, tile.column + column + 8 * x + lane % 4 * 2)[i % 2]);
    });
  }
  // The epilogue takes the tile in bands. Where registers allow, the first band's operands load meanwhile.
  constexpr int MOST_ROWS = 4 * THREADS * WIDTH / TILE_N, BAND = MOST_ROWS < TILE_M ? MOST_ROWS : TILE_M;
  constexpr bool FETCHES_EARLY = WARP_M * WARP_N <= 32 * 32;
  Patch<BAND, TILE_N, THREADS> patch;
  if (FETCHES_EARLY) patch.fetch(p, tile);
#pragma unroll 1
  for (int step = 0, slot = 0, free_slot = STAGES - 1; step < STEPS; ++step) {
    wait_for_groups<STAGES - 2>();
    __syncthreads();
    if (step + STAGES - 1 < STEPS) feeder.start(p, ring[free_slot], step + STAGES - 1);
    end_group_of_copies();
    Sums leading = {};
    multiply_stage(PROMOTES ? leading : sums, ring[slot], row, column, slice);
    if (PROMOTES) for_each_sum([&](int y, int x, int i) { sums[y][x][i] += leading[y][x][i]; });
    free_slot = slot;
    slot = slot + 1 == STAGES ? 0 : slot + 1;
  }

  // The sums become rows in the ring's memory, so that the epilogue loads and stores whole sectors.
  auto& pooled = *(Pooled(*)[SLICES][TILE_M][TILE_N + 8]) ring;
  __syncthreads();
  for_each_sum([&](int y, int x, int i) {
    if (i % 2 == 0)
      store_pack<2>(&pooled[slice][row + 16 * y + 4 * i + lane / 4][column + 8 * x + lane % 4 * 2],
                    &sums[y][x][i]);
  });
  __syncthreads();
#pragma unroll 1
  for (int top = 0; top < TILE_M; top += BAND) {
    const Tile corner{tile.place + top, tile.column};
    if (top > 0 || !FETCHES_EARLY) patch.fetch(p, corner, TILE_M - top);
    const auto total = [&](int y, int x) {
#if SLICES == 1
      return load_pack<WIDTH>(&pooled[0][top + y][x]);
#else
      Sum values[WIDTH] = {};
#pragma unroll
      for (int from = 0; from < SLICES; ++from) {
        const auto part = load_pack<WIDTH>(&pooled[from][top + y][x]);
#pragma unroll
        for (int l = 0; l < WIDTH; ++l) values[l] += part[l];
      }
      return make_pack<Result, WIDTH>(values);
#endif
    };
    patch.finish(p, corner, total, TILE_M - top);
  }
}
