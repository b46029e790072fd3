// How a warp of gemm.cuh makes results of its sums. With SCALES_SUMS it first applies their scales.

#if SCALES_SUMS

// The scales wait in the warp's registers. Each lane has those of its own rows, and of one pair in 64
// columns.
struct Scaler {
  RowScales rows[SLABS][2];
  ColumnScales columns[(TILE_N + 63) / 64];

  DEVICE void fetch(const Params& p, int row, int column) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i)
      rows[i / 2][i % 2] = row_scales(p, fn_min<int>(row + i / 2 * 64 + i % 2 * 8 + lane / 4, PLACES - 1));
#pragma unroll
    for (int i = 0; i < (TILE_N + 63) / 64; ++i)
      columns[i] = column_scales(p, fn_min<int>(column + 64 * i + 2 * lane, COLUMNS - 2));
  }

  // Leaves each pair of results in the place of its first sum.
  DEVICE void apply(Sums& sums) const {
#pragma unroll
    for (int i = 0; i < TILE_N / 8; ++i) {
      ColumnScales own = columns[i / 8];
#pragma unroll
      for (int word = 0; word < sizeof own / 4; ++word)
        ((unsigned*)&own)[word] =
            __shfl_sync(0xffffffff, ((unsigned*)&own)[word], 4 * i % 32 + threadIdx.x % 4);
#pragma unroll
      for (int j = 0; j < 2 * SLABS; ++j) {
        Sum* pair = &sums[j / 2][4 * i + j % 2 * 2];
        pair[0] = bit_cast<Sum>(scale_pair(pair, rows[j / 2][j % 2], own));
      }
    }
  }
};

DEVICE Pack<Result, 2> result_pair(const Sum* sums) { return bit_cast<Pack<Result, 2>>(sums[0]); }

#else

struct Scaler {
  DEVICE void fetch(const Params&, int, int) {}
  DEVICE void apply(Sums&) const {}
};

DEVICE Pack<Result, 2> result_pair(const Sum* sums) { return make_pack<Result, 2>(sums); }

#endif
