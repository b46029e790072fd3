// How gemm.cuh's warpgroups, blocks and shared memory are divided.

constexpr int CLUSTER_SIZE = SPLIT * PAIR;
constexpr int SHARERS = PING_PONG ? 1 : WARPGROUPS;
constexpr int SLABS = TILE_M / SHARERS / 64;  // a product instruction covers 64 rows
constexpr int ROW_BYTES = TILE_K * sizeof(Element);
constexpr int A_BYTES = (TILE_M + (HALO + 7) / 8 * 8) * ROW_BYTES;
constexpr int B_BYTES = TILE_N * ROW_BYTES;
constexpr int INPUT_BYTES = TERMS * A_BYTES, WEIGHT_BYTES = TERMS * SLIDE * B_BYTES;  // of a step
constexpr int TAP_STEPS = (CHANNELS + TILE_K - 1) / TILE_K;
constexpr int STEPS = TAPS_Z * TAPS_Y * TAPS_X / SLIDE * TAP_STEPS;
// With KEEPS_WEIGHTS, those of all the steps lie after the stages.
constexpr int STAGE_BYTES = INPUT_BYTES + (KEEPS_WEIGHTS ? 0 : WEIGHT_BYTES);
constexpr int OPERAND_BYTES = STAGES * STAGE_BYTES + (KEEPS_WEIGHTS ? STEPS * WEIGHT_BYTES : 0);

using Sums = Sum[SLABS][TILE_N / 2];

struct Shared {
  unsigned base;
  DEVICE unsigned stage(int i) const { return base + i * STAGE_BYTES; }
  DEVICE unsigned weights(int i, int step) const {
    return KEEPS_WEIGHTS ? stage(STAGES) + step * WEIGHT_BYTES : stage(i) + INPUT_BYTES;
  }
  DEVICE unsigned exchange() const { return base + OPERAND_BYTES; }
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

DEVICE int tile_number(int round) { return blockIdx.x / CLUSTER_SIZE + round * (gridDim.x / CLUSTER_SIZE); }
