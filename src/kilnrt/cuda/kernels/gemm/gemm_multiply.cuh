// The warpgroups of gemm.cuh that multiply.

// The column of a thread's pair of sums, from the tile's first.
DEVICE int column_of(int pair) {
  constexpr int RUN = DIRECT ? WIDTH : 2;
  return 2 * pair / RUN * 4 * RUN + threadIdx.x % 4 * RUN + 2 * pair % RUN;
}

DEVICE void start_from_bias(const Params& p, Sums& sums, int column, bool wanted) {
#pragma unroll
  for (int i = 0; i < TILE_N / 8; ++i) {
    Pack<Result, 2> pair = {};
    if (wanted) pair = bias_pair(p, column + column_of(i));
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[slab][4 * i + j] = HAS_BIAS ? widen(pair[j % 2]) : 0;
    }
  }
}

template <typename Visit>
DEVICE void for_each_sum(Visit visit) {
#pragma unroll
  for (int i = 0; i < SLABS * TILE_N / 2; ++i) visit(i / (TILE_N / 2), i % (TILE_N / 2));
}

DEVICE void pin_all(Sums& sums) {
  for_each_sum([&](int slab, int i) { pin(sums[slab][i]); });
}

// Tells those who fill the stage that this warp has read it.
DEVICE void release(Shared shared, int slot) {
  const int lane = threadIdx.x % 32;
  if (PAIR > 1 && lane < PAIR) barrier_arrive_in_block(lane, shared.emptied(slot));
  if (PAIR == 1 && lane == 0) barrier_arrive(shared.emptied(slot));
}

DEVICE void multiply_tiles(Sums& sums, unsigned a_address, unsigned b_address) {
  const u64 a = matrix_at<ROW_BYTES>(a_address);
  const u64 b = matrix_at<ROW_BYTES>(b_address);
#pragma unroll
  for (int tap = 0; tap < SLIDE; ++tap) {
#pragma unroll
    for (int bytes = 0; bytes < ROW_BYTES && bytes < CHANNELS * sizeof(Element); bytes += 32) {
#pragma unroll
      for (int i = 0; i < SLABS * TILE_N; i += PRODUCT_N) {
        const int slab = i / TILE_N, column = i % TILE_N;
        multiply(sums[slab] + column / 2, a + ((slab * 64 + tap * DILATION_X) * ROW_BYTES + bytes) / 16,
                 b + (tap * B_BYTES + column * ROW_BYTES + bytes) / 16);
      }
    }
  }
}

// `position` counts the stages that the block has used before.
//
// Tensor cores truncate their sums, so with PROMOTES the leading product leaves them after every stage.
// With TERMS, float32 operands come as three bfloat16 terms each, largest first, and the six products that
// float32 can tell are summed. The leading one alone decides where infinities and NaN go, since the other
// terms may be zero.
DEVICE void accumulate(Sums& sums, Shared shared, int warpgroup, unsigned position, int steps) {
  const int own_rows = PING_PONG ? 0 : warpgroup * SLABS * 64 * ROW_BYTES;
  Ring ring{(int)(position % STAGES), (int)(position / STAGES % 2)};
  int previous = 0;
  Sums leading = {}, rest = {};
  pin_all(sums);
  if (PROMOTES) pin_all(leading);
  if (TERMS > 1) pin_all(rest);
  int step = 0;
  // If the loop could be skipped, the compiler would wait for each product before it issued the next.
#pragma unroll 1
  do {
    barrier_wait(shared.filled(ring.slot), ring.parity);
    const unsigned a = shared.stage(ring.slot) + own_rows;
    const unsigned b = shared.weights(ring.slot, step);
    wgmma_fence();
    multiply_tiles(PROMOTES ? leading : sums, a, b);
    wgmma_commit();
    if (TERMS > 1) {
#pragma unroll
      for (int i = 1; i < TERMS * TERMS; ++i) {
        if (i / TERMS + i % TERMS < TERMS)
          multiply_tiles(rest, a + i / TERMS * A_BYTES, b + i % TERMS * B_BYTES);
      }
      wgmma_commit();
    }
    constexpr bool drains = PROMOTES && TERMS == 1;
    wgmma_wait<drains ? 0 : 1>();
    if (drains ? step + 1 < steps : step > 0) release(shared, drains ? ring.slot : previous);
    if (PROMOTES) {
      pin_all(leading);
      for_each_sum([&](int slab, int i) { sums[slab][i] += leading[slab][i], leading[slab][i] = 0; });
      pin_all(leading);
    }
    previous = ring.slot;
    ring.advance();
  } while (++step < steps);
  if (PING_PONG && threadIdx.x % 32 == 0) barrier_arrive(shared.turn(warpgroup ^ 1));
  wgmma_wait<0>();
  release(shared, previous);
  pin_all(sums);
  if (TERMS > 1) {
    pin_all(rest);
    for_each_sum(
        [&](int slab, int i) { sums[slab][i] += isfinite((float)rest[slab][i]) ? rest[slab][i] : 0; });
  }
}
