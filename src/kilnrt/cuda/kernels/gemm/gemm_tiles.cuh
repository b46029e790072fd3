// How gemm.cuh's work and shared memory are divided.
//
// A tile has TILE_M places, which are rows of the result. With SLIDE, one stage serves all the taps along
// x, each reading the same pixels from a little further on. Each line of the result then ends in HALO
// places that are no rows.

constexpr int CLUSTER_SIZE = SPLIT * PAIR;
constexpr int SHARERS = PING_PONG ? 1 : WARPGROUPS;
constexpr int SLABS = TILE_M / SHARERS / 64;  // a product instruction covers 64 rows
constexpr int HALO = (SLIDE - 1) * DILATION_X;
constexpr int ROW_BYTES = TILE_K * sizeof(Element);
constexpr int A_BYTES = (TILE_M + (HALO + 7) / 8 * 8) * ROW_BYTES;
constexpr int B_BYTES = TILE_N * ROW_BYTES;
constexpr int STAGE_BYTES = TERMS * (A_BYTES + SLIDE * B_BYTES);
constexpr int TAP_STEPS = (CHANNELS + TILE_K - 1) / TILE_K;
constexpr int STEPS = TAPS_Z * TAPS_Y * TAPS_X / SLIDE * TAP_STEPS;
constexpr int TILES_N = (COLUMNS + TILE_N - 1) / TILE_N;

using Sums = Sum[SLABS][TILE_N / 2];

struct Shared {
  unsigned base;
  DEVICE unsigned stage(int i) const { return base + i * STAGE_BYTES; }
  DEVICE unsigned weights(int i) const { return stage(i) + TERMS * A_BYTES; }
  DEVICE unsigned exchange() const { return stage(STAGES); }
  DEVICE unsigned filled(int i) const { return exchange() + EXCHANGE_BYTES + 8 * i; }
  DEVICE unsigned emptied(int i) const { return filled(STAGES + i); }
  DEVICE unsigned turn(int warpgroup) const { return filled(2 * STAGES + warpgroup); }
  DEVICE unsigned handed_over() const { return turn(0); }
  DEVICE unsigned finished() const { return turn(1); }
};

struct Ring {
  int slot = 0, parity = 0;
  DEVICE void advance() {
    if (++slot == STAGES) slot = 0, parity ^= 1;
  }
};

struct Tile {
  int place, column;
};

// The blocks of a PAIR take tiles one above the other, which count as one.
DEVICE unsigned tiles_down(const Params& p) { return (PLACES + PAIR * TILE_M - 1) / (PAIR * TILE_M); }
DEVICE int tile_count(const Params& p) { return tiles_down(p) * TILES_N; }
DEVICE int tile_number(int round) { return blockIdx.x / CLUSTER_SIZE + round * (gridDim.x / CLUSTER_SIZE); }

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
    width = min(width, fast - start);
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
