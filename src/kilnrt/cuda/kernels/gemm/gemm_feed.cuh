// The thread of gemm.cuh that fills the stages through TMA.

// Calls `use` with the coordinates of one tap's weights in their map.
template <typename Use>
DEVICE void at_weights(unsigned step, int tap, int column, Use use) {
  const int channel = step % TAP_STEPS * TILE_K;
  tap += step / TAP_STEPS * SLIDE;
#if DIRECT
  use(tap * CHANNELS + channel, 0, 0, 0, (int)((unsigned)column / (4 * WIDTH)));
#else
  use(channel, tap, column);
#endif
}

// Each block of a PAIR loads half of the weights for both.
DEVICE void load_weights(const Params& p, Shared shared, int slot, Tile tile, unsigned step) {
  barrier_expect(shared.filled(slot), INPUT_BYTES + WEIGHT_BYTES);
  const int share = blockIdx.x % PAIR * (TILE_N / PAIR);
#pragma unroll
  for (int i = 0; i < SLIDE * TERMS; ++i) {
    const unsigned to = shared.weights(slot, step) + i * B_BYTES + share * ROW_BYTES;
    at_weights(step, i, tile.column + share, [&](auto... at) {
      if (PAIR > 1) copy_box_to_pair(to, shared.filled(slot), p.map1, at...);
      if (PAIR == 1) copy_box(to, shared.filled(slot), p.map1, at...);
    });
  }
}

// Constant weights do not depend on the kernel before, so these stages of them load while it finishes.
DEVICE int early_stages(int steps) { return CONSTANT_WEIGHTS ? min(steps, STAGES) : 0; }

DEVICE void feed_early(const Params& p, Shared shared, int first_step, int steps) {
  const int early = early_stages(steps);
  const Tile first = tile_at(p, tile_number(0));
  for (int i = 0; i < early; ++i) load_weights(p, shared, i, first, first_step + i);
  if (CONSTANT_WEIGHTS && first.place < PAIR * TILE_M) {
    for (unsigned step = first_step + early; step < first_step + min(steps, 48 / SLIDE); ++step) {
      for (int i = 0; i < SLIDE; ++i) {
        at_weights(step, i, first.column + blockIdx.x % PAIR * (TILE_N / PAIR),
                   [&](auto... at) { prefetch_box(p.map1, at...); });
      }
    }
  }
}

DEVICE void feed(const Params& p, Shared shared, int first_step, int steps) {
  wait_for_inputs();
  int early = early_stages(steps);
  Ring ring;
  for (int round = 0; tile_number(round) < tile_count(p); ++round) {
    const Tile tile = tile_at(p, tile_number(round));
    const unsigned line = (unsigned)tile.place / (unsigned)(OUT_X + HALO);
    const unsigned plane = line / (unsigned)OUT_Y;
    const int x = (tile.place - line * (OUT_X + HALO)) * STRIDE_X - BEFORE_X;
    const int y = line % (unsigned)OUT_Y * STRIDE_Y - BEFORE_Y;
    const int z = plane % (unsigned)OUT_Z * STRIDE_Z - BEFORE_Z;
    const int image = plane / (unsigned)OUT_Z;
    const int first_channel = GROUPS > 1 ? (unsigned)tile.column / (COLUMNS / GROUPS) * CHANNELS : 0;
    for (unsigned step = first_step; step < first_step + steps; ++step, --early, ring.advance()) {
      if (early <= 0) {
        barrier_wait(shared.emptied(ring.slot), ring.parity ^ 1);
        if (KEEPS_WEIGHTS && round > 0) {
          barrier_expect(shared.filled(ring.slot), INPUT_BYTES);
        } else {
          load_weights(p, shared, ring.slot, tile, step);
        }
      }
      const unsigned to = shared.stage(ring.slot);
      const unsigned filled = shared.filled(ring.slot);
      const int channel = first_channel + step % TAP_STEPS * TILE_K;
      const unsigned tap = step / TAP_STEPS * SLIDE;
      const unsigned dx = tap % TAPS_X * DILATION_X;
      const unsigned dy = tap / TAPS_X % TAPS_Y * DILATION_Y;
      if (WINDOW_AXES == 3) {
        copy_windows(to, filled, p.map0, channel, x, y, z, image, dx, dy,
                     tap / (TAPS_X * TAPS_Y) * DILATION_Z);
      } else if (WINDOW_AXES == 2) {
        copy_windows(to, filled, p.map0, channel, x, y, image, dx, dy);
      } else {
#pragma unroll
        for (int term = 0; term < TERMS; ++term)
          copy_box(to + term * A_BYTES, filled, p.map0, term * CHANNELS + channel, tile.place);
      }
    }
  }
  // A block must not end while its partner has yet to signal to it.
  for (int i = 0; PAIR > 1 && i < STAGES; ++i, ring.advance())
    barrier_wait(shared.emptied(ring.slot), ring.parity ^ 1);
}
