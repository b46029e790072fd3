// The epilogue of gemm.cuh straight from the sums, with no pass through shared memory.
//
// The tensor cores give each lane of a quad two columns in every eight. The weights are loaded in such an
// order that a lane's sums are runs of WIDTH neighbours instead, and the quad's four runs are one SPAN.

#if DIRECT
constexpr int SPAN = 4 * WIDTH;
constexpr int OWN_ROWS = 2 * SLABS;

DEVICE void run_direct_tiles(const Params& p, Shared shared, int warpgroup) {
  constexpr int SPANS = TILE_N / SPAN;
  const int own_row =
      (PING_PONG ? 0 : warpgroup * SLABS * 64) + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
  const auto for_rows = [&](Tile tile, int span, auto visit) {
#pragma unroll
    for (int y = 0; y < OWN_ROWS; ++y) {
      at_result(p, tile, own_row + y / 2 * 64 + y % 2 * 8, column_of(span * WIDTH / 2),
                [&](int row, int column) { visit(y, row, column); });
    }
  };
  // The next span's operands load while this one is finished, even if it is another tile's.
  struct {
    Operands rows[OWN_ROWS];
  } next;
  const auto fetch = [&](Tile tile, int span) {
    for_rows(tile, span, [&](int y, int row, int column) { fetch_operands(p, row, column, next.rows[y]); });
  };
  int round = PING_PONG ? warpgroup : 0;
  if (tile_number(round) >= tile_count(p)) return;
  Tile tile = tile_at(p, tile_number(round));
  wait_for_inputs();
  let_next_kernel_start();
  fetch(tile, 0);
  for (bool is_last = false; !is_last;) {
    Sums sums;
    start_from_bias(p, sums, tile.column, true);
    Columns columns;
    const auto open = [&](int span) {
      fetch_columns(p, min(tile.column + column_of(span * WIDTH / 2), COLUMNS - WIDTH), columns);
    };
    if (!PROMOTES) open(0);
    if (PING_PONG) barrier_wait(shared.turn(warpgroup), (round / 2 + warpgroup + 1) % 2);
    accumulate(sums, shared, warpgroup, round * STEPS, STEPS);
    round += PING_PONG ? 2 : 1;
    is_last = tile_number(round) >= tile_count(p);
    const Tile following = tile_at(p, is_last ? 0 : tile_number(round));
#pragma unroll
    for (int span = 0; span < SPANS; ++span) {
      const auto current = next;
      if (span > 0 || PROMOTES) open(span);
      if (span + 1 < SPANS) fetch(tile, span + 1);
      if (span + 1 == SPANS && !is_last) fetch(following, 0);
      for_rows(tile, span, [&](int y, int row, int column) {
        Sum run[WIDTH];
#pragma unroll
        for (int l = 0; l < WIDTH; ++l) run[l] = sums[y / 2][(span * WIDTH + l) / 2 * 4 + y % 2 * 2 + l % 2];
        run_epilogue(p, row, column, make_pack<Result, WIDTH>(run), current.rows[y], columns);
      });
    }
    tile = following;
  }
}
#endif
