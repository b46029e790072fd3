// How gemm.cuh and mma.cuh divide the result.
//
// A tile has TILE_M places, which are rows of the result. With SLIDE, one stage serves all the taps along
// x, each reading the same pixels from a little further on. Each line of the result then ends in HALO
// places that are no rows.

constexpr int HALO = (SLIDE - 1) * DILATION_X;
constexpr int TILES_N = (COLUMNS + TILE_N - 1) / TILE_N;

struct Tile {
  int place, column;
};

// The blocks of a PAIR take tiles one above the other, which count as one.
DEVICE unsigned tiles_down(const Params& p) { return (PLACES + PAIR * TILE_M - 1) / (PAIR * TILE_M); }
DEVICE int tile_count(const Params& p) { return tiles_down(p) * TILES_N; }

// Neighbouring blocks share the larger operand, so that it comes from memory once. The smaller one is
// taken in bands that stay in the L2 cache meanwhile.
DEVICE Tile tile_at(const Params& p, unsigned i) {
  if (p.backwards) i = tile_count(p) - 1 - i;
  const unsigned fast = ROWS_FIRST ? tiles_down(p) : TILES_N;
  const unsigned slow = ROWS_FIRST ? TILES_N : tiles_down(p);
  const unsigned widest = ROWS_FIRST ? BAND_M : BAND_N;
  unsigned start = 0, width = fast;
  if (fast > widest) {
    const unsigned bands = (fast + widest - 1) / widest;
    width = (fast + bands - 1) / bands;
    start = i / (width * slow) * width;
    i -= start * slow;
    width = fn_min(width, fast - start);
  }
  const int down = ROWS_FIRST ? start + i % width : i / width;
  const int across = ROWS_FIRST ? i / width : start + i % width;
  return {(down * PAIR + (int)(blockIdx.x % PAIR)) * TILE_M, across * TILE_N};
}

// Calls `visit` with the row and the column of the result at (y, x) from the corner, if there is one.
template <typename Visit>
DEVICE void at_result(const Params& p, Tile corner, int y, int x, Visit visit) {
  const unsigned place = corner.place + y;
  const unsigned line = HALO > 0 ? place / (unsigned)(OUT_X + HALO) : 0;
  const bool is_row = place < PLACES && (HALO == 0 || place - line * (OUT_X + HALO) < OUT_X);
  if (is_row && (COLUMNS % TILE_N == 0 || corner.column + x < COLUMNS))
    visit((int)(place - line * HALO), corner.column + x);
}

// A rectangle of results, dealt out in runs of WIDTH to THREADS threads.
template <int HEIGHT, int ACROSS, int THREADS>
struct Patch {
  static constexpr int RUNS = HEIGHT * ACROSS / WIDTH;
  static constexpr int ITEMS = (RUNS + THREADS - 1) / THREADS;
  Operands operands[ITEMS];

  template <typename Visit>
  DEVICE void for_each(const Params& p, Tile corner, int height, Visit visit) {
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      const int run = item * THREADS + threadIdx.x % THREADS;
      const int y = run / (ACROSS / WIDTH);
      const int x = run % (ACROSS / WIDTH) * WIDTH;
      if ((RUNS % THREADS == 0 || run < RUNS) && y < height)
        at_result(p, corner, y, x, [&](int row, int column) { visit(operands[item], y, x, row, column); });
    }
  }

  DEVICE void fetch(const Params& p, Tile corner, int height = HEIGHT) {
    for_each(p, corner, height,
             [&](Operands& o, int, int, int row, int column) { fetch_operands(p, row, column, o); });
  }

  template <typename Read>
  DEVICE void finish(const Params& p, Tile corner, Read read, int height = HEIGHT) {
    for_each(p, corner, height, [&](Operands& o, int y, int x, int row, int column) {
      run_epilogue(p, row, column, read(y, x), o);
    });
  }
};
