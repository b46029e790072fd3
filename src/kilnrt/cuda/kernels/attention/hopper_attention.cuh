// Attention with Hopper's TMA and wgmma.
//
// Each warpgroup takes 64 queries and all the keys. Operands lie in boxes of 64 columns, with zeros
// beyond their ends. Several blocks share an SM, so one's softmax hides behind another's products.
// The generator defines the constants, `score`, `mix` and where each head lies.

constexpr int KEY_BOXES = (HEAD_DIM + 63) / 64;
constexpr int VALUE_BOXES = PADDED_VALUE_DIM / 64;
constexpr int QUERY_BOX_BYTES = 16 * QUERY_WARPS * 128;
constexpr int BOX_BYTES = WARP_KEYS * 128;
constexpr int STAGE_BYTES = (KEY_BOXES + VALUE_BOXES) * BOX_BYTES;

struct Shared {
  unsigned base;
  DEVICE unsigned queries(int box) const { return base + box * QUERY_BOX_BYTES; }
  DEVICE unsigned keys(int slot, int box) const {
    return queries(KEY_BOXES) + slot * STAGE_BYTES + box * BOX_BYTES;
  }
  DEVICE unsigned values(int slot, int box) const { return keys(slot, KEY_BOXES + box); }
  DEVICE unsigned filled(int slot) const { return keys(STAGES, 0) + 8 * slot; }
};

// The queries come with the first keys.
DEVICE void load_stage(const Params& p, Shared shared, const Place& place, unsigned stage) {
  if (stage * WARP_KEYS >= place.seen_keys) return;
  const int slot = stage % STAGES;
  const unsigned barrier = shared.filled(slot);
  const int key_head = place.head / (unsigned)HEADS_A_GROUP;
  barrier_expect(barrier, STAGE_BYTES + (stage == 0 ? KEY_BOXES * QUERY_BOX_BYTES : 0));
  for (int box = 0; box < KEY_BOXES; ++box) {
    if (stage == 0)
      copy_box(shared.queries(box), barrier, p.map0, 64 * box, place.first_query, place.head, place.batch);
    copy_box(shared.keys(slot, box), barrier, p.map1, 64 * box, stage * WARP_KEYS, key_head, place.batch);
  }
  for (int box = 0; box < VALUE_BOXES; ++box)
    copy_box(shared.values(slot, box), barrier, p.map2, 64 * box, stage * WARP_KEYS, key_head, place.batch);
}

DEVICE void attend(const Params& p, Running& state, Shared shared, int slot, int warpgroup,
                   const Masks& masks, const Corner& corner) {
  Scores scores = {};
  pin_fragments(scores);
  wgmma_fence();
#pragma unroll
  for (int d = 0; d < HEAD_DIM; d += 16) {
    score(scores[0], matrix_at<128>(shared.queries(d / 64) + warpgroup * 64 * 128) + d % 64 / 8,
          matrix_at<128>(shared.keys(slot, d / 64)) + d % 64 / 8);
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin_fragments(scores);
  Weights weights;
  weigh(p, state, scores, masks, corner, weights);
  pin_fragments(weights);
  pin_fragments(state.out);
  wgmma_fence();
#pragma unroll
  for (int j = 0; j < WARP_KEYS / 16; ++j) {
#pragma unroll
    for (int box = 0; box < VALUE_BOXES; ++box)
      mix(state.out[8 * box], weights[j], matrix_at<128>(shared.values(slot, box)) + j * 128);
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin_fragments(state.out);
}

KERNEL(kilnrt_attention, THREADS, RESIDENTS) {
  extern __shared__ __align__(1024) char memory[];
  const Shared shared{(unsigned)__cvta_generic_to_shared(memory)};
  const Place place(p);
  const int warpgroup = __shfl_sync(0xffffffff, threadIdx.x / 128, 0);
  const int warpgroup_query = place.first_query + 64 * warpgroup;
  const int query = place.first_query + 16 * (threadIdx.x / 32);
  if (threadIdx.x == 0) {
    prefetch_map(p.map0), prefetch_map(p.map1), prefetch_map(p.map2);
    for (int slot = 0; slot < STAGES; ++slot) barrier_init(shared.filled(slot), 1);
    publish_barriers();
  }
  __syncthreads();
  let_next_kernel_start();
  wait_for_inputs();
  if (threadIdx.x == 0) {
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage) load_stage(p, shared, place, stage);
  }
  Running state = {{MINUS_INFINITY, MINUS_INFINITY}};
#pragma unroll 1
  for (unsigned stage = 0; stage * WARP_KEYS < place.seen_keys; ++stage) {
    const int key = stage * WARP_KEYS;
    Masks masks;
    const Corner corner{place.batch, place.head, query, key};
    load_masks(p, masks, corner, true, false);
    barrier_wait(shared.filled(stage % STAGES), stage / STAGES % 2);
    __syncwarp();
    if (warpgroup_query < QUERIES && !(CAUSAL && key > warpgroup_query + 63))
      attend(p, state, shared, stage % STAGES, warpgroup, masks, corner);
    if (key + STAGES * WARP_KEYS >= place.seen_keys) continue;
    __syncthreads();
    if (threadIdx.x == 0) load_stage(p, shared, place, stage + STAGES);
  }
  store_results(p, state.out, state.total, place.batch, place.head, query);
}
