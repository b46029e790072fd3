// The ways in which gemm.cuh takes tiles from their sums through shared memory to the epilogue.

#if !DIRECT
// Each warp turns its sums into rows through shared memory, 16 by CHUNK at a time, so that the epilogue
// loads and stores whole sectors. The next chunk's operands load while this one is finished.
DEVICE void run_tiles(const Params& p, Shared shared, char* exchange, int warpgroup) {
  constexpr int PITCH = CHUNK + 8;
  constexpr int CHUNKS = TILE_N / CHUNK;
  const int lane = threadIdx.x % 32;
  Result* staging = (Result*)exchange + threadIdx.x / 32 * 16 * PITCH;
  const int own_row = (PING_PONG ? 0 : warpgroup * SLABS * 64) + threadIdx.x / 32 % 4 * 16;
  for (int round = PING_PONG ? warpgroup : 0;; round += PING_PONG ? 2 : 1) {
    if (tile_number(round) >= tile_count(p)) return;
    const Tile tile = tile_at(p, tile_number(round));
    const auto corner = [&](unsigned c) {
      return Tile{tile.place + own_row + (int)(c / CHUNKS) * 64, tile.column + (int)(c % CHUNKS) * CHUNK};
    };
    Sums sums;
    start_from_bias(p, sums, tile.column, true);
    if (round < WARPGROUPS) {
      wait_for_inputs();
      let_next_kernel_start();
    }
    Patch<16, CHUNK, 32> next;
    Scaler scaler;
    const auto fetch = [&] { next.fetch(p, corner(0)), scaler.fetch(p, tile.place + own_row, tile.column); };
    if (!PROMOTES) fetch();
    if (PING_PONG) barrier_wait(shared.turn(warpgroup), (round / 2 + warpgroup + 1) % 2);
    accumulate(sums, shared, warpgroup, round * STEPS, STEPS);
    if (PROMOTES) fetch();  // there were no registers for it until now
    scaler.apply(sums);
#pragma unroll 1
    for (int chunk = 0; chunk < SLABS * CHUNKS; ++chunk) {
      __syncwarp();
#pragma unroll
      for (int c = 0; c < SLABS * CHUNKS; ++c) {
        if (c != chunk) continue;
#pragma unroll
        for (int j = 0; j < CHUNK / 4; ++j) {
          Result* to = staging + (lane / 4 + j % 2 * 8) * PITCH + j / 2 * 8 + lane % 4 * 2;
          *(Pack<Result, 2>*)to = result_pair(&sums[c / CHUNKS][c % CHUNKS * CHUNK / 2 + 2 * j]);
        }
      }
      __syncwarp();
      auto current = next;
      if (chunk + 1 < SLABS * CHUNKS) next.fetch(p, corner(chunk + 1));
      current.finish(p, corner(chunk),
                     [&](int y, int x) { return load_pack<WIDTH>(staging + y * PITCH + x); });
    }
  }
}
#endif

#if SPLIT > 1
// Each block of the cluster is sent everyone's sums for its share of the rows, and finishes those.
DEVICE void run_split_tile(const Params& p, Shared shared, char* exchange, int warpgroup, int steps) {
  constexpr int SHARE = (TILE_M + SPLIT - 1) / SPLIT;
  // Columns go in groups of eight, row after row, so that what a warp sends at once is contiguous.
  const auto cell = [](int from, int y, int x) {
    return ((from * (TILE_N / 8) + x / 8) * (SHARE | 1) + y) * 8 + x % 8;
  };
  const int rank = blockIdx.x % SPLIT;
  const Tile tile = tile_at(p, tile_number(0));
  const Tile corner{tile.place + rank * SHARE, tile.column};
  const int height = TILE_M - rank * SHARE;
  Sums sums;
  start_from_bias(p, sums, tile.column, rank == 0);
  cluster_wait();
  wait_for_inputs();
  let_next_kernel_start();
  Patch<SHARE, TILE_N, 128 * WARPGROUPS> patch;
  patch.fetch(p, corner, height);
  accumulate(sums, shared, warpgroup, 0, steps);
#pragma unroll
  for (int half = 0; half < 2 * SLABS; ++half) {
    const int y =
        (warpgroup * SLABS + half / 2) * 64 + threadIdx.x / 32 % 4 * 16 + half % 2 * 8 + threadIdx.x % 32 / 4;
    if (tile.place + y >= PLACES) continue;
    const unsigned line = shared.exchange() + 4 * cell(rank, y % SHARE, threadIdx.x % 4 * 2);
#pragma unroll
    for (int i = 0; i < TILE_N / 8; ++i) {
      const float* pair = &sums[half / 2][4 * i + half % 2 * 2];
      store_in_block(y / SHARE, line + 4 * cell(0, 0, 8 * i), pair[0], pair[1]);
    }
  }
  cluster_arrive();
  cluster_wait();
  const auto total = [&](int y, int x) {
    float values[WIDTH] = {};
#pragma unroll
    for (int from = 0; from < SPLIT; ++from) {
      const auto part = load_pack<WIDTH>((float*)exchange + cell(from, y, x));
#pragma unroll
      for (int l = 0; l < WIDTH; ++l) values[l] += part[l];
    }
    return make_pack<Result, WIDTH>(values);
  };
  patch.finish(p, corner, total, height);
}

#endif

#if FINISHERS > 0
// The warpgroups leave each whole tile in shared memory and go on to the next. Other warps finish it
// meanwhile, so the tile can be as large as the registers allow and its epilogue still be hidden.
constexpr int TILE_PITCH = TILE_N + 8;

DEVICE void finish_handed_tile(const Params& p, Shared shared, char* exchange, int round, int thread,
                               int threads) {
  constexpr int RUNS = TILE_M * TILE_N / WIDTH;
  constexpr int AHEAD = sizeof(Operands) == 1 ? 2 : sizeof(Operands) <= 16 ? 4 : 3;
  const Tile tile = tile_at(p, tile_number(round));
  const auto at_run = [&](unsigned run, auto visit) {
    const int y = run / (TILE_N / WIDTH);
    const int x = run % (TILE_N / WIDTH) * WIDTH;
    if (run < RUNS)
      at_result(p, tile, y, x, [&](int row, int column) { visit(row, column, y * TILE_PITCH + x); });
  };
  Operands operands[AHEAD];
  const auto fetch = [&](int first) {
#pragma unroll
    for (int i = 0; i < AHEAD; ++i)
      at_run(first + i * threads,
             [&](int row, int column, int) { fetch_operands(p, row, column, operands[i]); });
  };
  fetch(thread);
  barrier_wait(shared.handed_over(), round % 2);
#pragma unroll 1
  for (int first = thread; first < RUNS; first += AHEAD * threads) {
    Operands current[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) current[i] = operands[i];
    fetch(first + AHEAD * threads);
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      at_run(first + i * threads, [&](int row, int column, int cell) {
        run_epilogue(p, row, column, load_pack<WIDTH>((Result*)exchange + cell), current[i]);
      });
    }
  }
}

DEVICE void finish_handed_tiles(const Params& p, Shared shared, char* exchange, int thread) {
  wait_for_inputs();
  for (int round = 0; tile_number(round) < tile_count(p); ++round) {
    const bool is_last = tile_number(round + 1) >= tile_count(p);
    finish_handed_tile(p, shared, exchange, round, thread, FINISHERS + (is_last ? 128 * WARPGROUPS : 0));
    __syncwarp();
    if (thread % 32 == 0) barrier_arrive(shared.finished());
  }
}

DEVICE void hand_over_tiles(const Params& p, Shared shared, char* exchange, int warpgroup) {
  const int lane = threadIdx.x % 32;
  const int own_row = warpgroup * SLABS * 64 + threadIdx.x / 32 % 4 * 16;
  const unsigned corner =
      shared.exchange() + ((own_row + lane % 16) * TILE_PITCH + lane / 16 * 8) * sizeof(Result);
  // The next tile's bias waits in the warp's registers, a pair of columns to a word.
  unsigned bias[(TILE_N + 63) / 64];
  const auto fetch_bias = [&](int round) {
    const int column = tile_at(p, tile_number(round)).column + 2 * lane;
#pragma unroll
    for (int i = 0; i < (TILE_N + 63) / 64; ++i)
      bias[i] = 64 * i + 2 * lane < TILE_N ? bias_pair(p, column + 64 * i).words[0] : 0;
  };
  fetch_bias(0);
  wait_for_inputs();
  let_next_kernel_start();
  int round = 0;
  for (bool is_last = false; !is_last; ++round) {
    is_last = tile_number(round + 1) >= tile_count(p);
    Sums sums;
#pragma unroll
    for (int i = 0; i < TILE_N / 8; ++i) {
      const Pack<Result, 2> pair{HAS_BIAS ? __shfl_sync(0xffffffff, bias[i / 8], 4 * i % 32 + lane % 4) : 0};
#pragma unroll
      for (int j = 0; j < 4 * SLABS; ++j) sums[j / 4][4 * i + j % 4] = HAS_BIAS ? widen(pair[j % 2]) : 0;
    }
    if (!is_last) fetch_bias(round + 1);
    const Tile tile = tile_at(p, tile_number(round));
    Scaler scaler;
    scaler.fetch(p, tile.place + own_row, tile.column);
    accumulate(sums, shared, warpgroup, round * STEPS, STEPS);
    scaler.apply(sums);
    barrier_wait(shared.finished(), (round + 1) % 2);
#pragma unroll
    for (int i = 0; i < SLABS * TILE_N / 16; ++i) {
      const int slab = i / (TILE_N / 16), x = i % (TILE_N / 16) * 16;
      unsigned words[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) words[j] = result_pair(&sums[slab][x / 2 + 2 * j]).words[0];
      store_matrices(corner + (slab * 64 * TILE_PITCH + x) * sizeof(Result), words);
    }
    __syncwarp();
    if (lane == 0) barrier_arrive(shared.handed_over());
  }
  // Nothing would hide the last tile's epilogue, so all take part.
  finish_handed_tile(p, shared, exchange, round - 1, FINISHERS + threadIdx.x, FINISHERS + 128 * WARPGROUPS);
}
#endif
