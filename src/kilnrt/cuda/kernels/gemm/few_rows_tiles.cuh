// The tiles of few_rows.cuh. A grouped product has tiles for each run of up to TILE_M rows of one group.

constexpr int THREADS = 32 * WARPS;
constexpr unsigned ACROSS = (COLUMNS + TILE_N - 1) / TILE_N;

struct Tile {
  int row, rows, column, matrix;
};

// Where a block's share of the tiles starts. Neighbours read the same rows, which then stay in the L1 cache.
DEVICE int share_of(unsigned block, unsigned tiles) {
  return block * (tiles / BLOCKS) + min((int)block, (int)(tiles % BLOCKS));
}

#if IS_GROUPED

struct Band {
  unsigned row : 16, rows : 6, matrix : 10;
};

// Until the kernel has waited, the L1 cache may hold what was there before.
template <typename T>
DEVICE i64 fresh(const T& value) {
  return READS_AHEAD ? *(const volatile T*)&value : value;
}

struct Tiles {
  int first, end;  // of this block
  int tallest;
  const Band* bands;

  // Every block lists all the bands, and each lane of its first warp those of a few groups. The rows after
  // the last end are one more group, since the epilogue has to see them.
  DEVICE Tiles(const Params& p) {
    constexpr int OWN = (MATRICES + 32) / 32;
    SHARED Band list[MOST_BANDS];
    SHARED int totals[2];
    if (threadIdx.x < 32) {
      int ends[OWN + 1], own = 0, most = 1;
#pragma unroll
      for (int i = 0; i <= OWN; ++i) {
        const int group = threadIdx.x * OWN + i - 1;
        ends[i] = group < 0           ? 0
                  : group >= MATRICES ? (int)ROWS
                                      : fn_min<i64>(fn_max<i64>(fresh(ENDS[group]), 0), ROWS);
        if (i > 0) own += (max(ends[i] - ends[i - 1], 0) + TILE_M - 1) / TILE_M;
        if (i > 0) most = max(most, ends[i] - ends[i - 1]);
      }
      int next = 0, all = own;
#pragma unroll
      for (int mask = 1; mask < 32; mask *= 2) {
        const int others = from_lane_xor(all, mask);
        next += threadIdx.x & mask ? others : 0;
        all += others;
      }
      // Only ends that do not ascend could make too many.
      most = __reduce_max_sync(0xffffffff, most);
      if (threadIdx.x == 0) totals[0] = min(all, MOST_BANDS), totals[1] = min(most, TILE_M);
#pragma unroll
      for (int i = 0; i < OWN; ++i) {
        const unsigned matrix = min((int)threadIdx.x * OWN + i, MATRICES - 1);
#pragma unroll 1
        for (int row = ends[i]; row < ends[i + 1] && next < MOST_BANDS; row += TILE_M)
          list[next++] = {(unsigned)row, (unsigned)min(ends[i + 1] - row, TILE_M), matrix};
      }
    }
    __syncthreads();
    first = share_of(blockIdx.x, totals[0] * ACROSS), end = share_of(blockIdx.x + 1, totals[0] * ACROSS);
    tallest = totals[1], bands = list;
  }

  DEVICE Tile at(const Params&, int number) const {
    const Band band = bands[number / ACROSS];
    return {(int)band.row, (int)band.rows, (int)(number % ACROSS * TILE_N), (int)band.matrix};
  }
};

#else

struct Tiles {
  int first = share_of(blockIdx.x, ACROSS), end = share_of(blockIdx.x + 1, ACROSS);
  int tallest;

  DEVICE Tiles(const Params& p) : tallest(ROWS) {}
  DEVICE Tile at(const Params&, int number) const { return {0, tallest, number * TILE_N, 0}; }
};

#endif
