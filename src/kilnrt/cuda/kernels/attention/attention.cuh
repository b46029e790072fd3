// Attention on the tensor cores of Ampere and later. On Hopper it serves problems with few queries.
//
// A block has QUERY_WARPS by KEY_WARPS warps. Each takes 16 queries, and WARP_KEYS keys of every stage;
// warps with the same queries pool their results at the end, which keeps small problems short.
// With very few queries, the stages are dealt out to SPLITS blocks, whose results join_splits.cuh joins.
// The generator defines the constants, and the addresses of the rows of each operand.

constexpr int STAGE_KEYS = WARP_KEYS * KEY_WARPS;
constexpr int HEAD_DIM_16 = (HEAD_DIM + 15) / 16;
constexpr int VALUE_16 = PADDED_VALUE_DIM / 16;
constexpr int KEY_PITCH = 16 * HEAD_DIM_16 + 8;
constexpr int VALUE_PITCH = 16 * VALUE_16 + 8;
constexpr int STAGE_ELEMENTS = STAGE_KEYS * (KEY_PITCH + VALUE_PITCH);
// A megabyte of each layer can stay in the L2 cache between calls. More would only push the rest out.
constexpr int MOST_KEYS_KEPT = (1 << 20) / sizeof(Element) / (HEAD_DIM + VALUE_DIM);

// The rows of a paged cache that a thread copies. They are looked up a stage early, so that no copy waits.
template <int PITCH>
struct PagedRows {
  I rows[(STAGE_KEYS * RUNS_IN<PITCH> + THREADS - 1) / THREADS];

  DEVICE const I* found() const { return IS_PAGED ? rows : nullptr; }
  DEVICE void look_up(const Params& p, int batch, int first, int limit) {
#if IS_PAGED
#pragma unroll
    for (int i = 0; i < sizeof(rows) / sizeof(I); ++i) {
      const int key = first + (i * THREADS + threadIdx.x) / RUNS_IN<PITCH>;
      rows[i] = key < limit ? paged_row(p, batch, key) : 0;
    }
#endif
  }
};

DEVICE void attend(const Params& p, Running& state, const unsigned (&queries)[HEAD_DIM_16][4],
                   const Element* keys, const Element* values, const Masks& masks, const Corner& corner) {
  const int lane = threadIdx.x % 32;
  Scores scores = {};
#pragma unroll
  for (int d = 0; d < HEAD_DIM_16; ++d) {
#pragma unroll
    for (int j = 0; j < WARP_KEYS / 16; ++j) {
      unsigned k[4];
      load_fragment(k, keys + (16 * j + lane / 16 * 8 + lane % 8) * KEY_PITCH + 16 * d + lane / 8 % 2 * 8);
      multiply_fragments<Element>(scores[2 * j], queries[d], k[0], k[1]);
      multiply_fragments<Element>(scores[2 * j + 1], queries[d], k[2], k[3]);
    }
  }
  Weights weights;
  weigh(p, state, scores, masks, corner, weights);
#pragma unroll
  for (int j = 0; j < WARP_KEYS / 16; ++j) {
#pragma unroll
    for (int d = 0; d < VALUE_16; ++d) {
      unsigned v[4];
      load_transposed(v, values + (16 * j + lane % 16) * VALUE_PITCH + 16 * d + lane / 16 * 8);
      multiply_fragments<Element>(state.out[2 * d], weights[j], v[0], v[1]);
      multiply_fragments<Element>(state.out[2 * d + 1], weights[j], v[2], v[3]);
    }
  }
}

// Leaves the first key warp of each query warp with the results of all.
DEVICE void pool_key_warps(Running& state, float* exchange, int key_warp) {
  constexpr int GROUP = 32 * QUERY_WARPS;
  constexpr int FLOATS = sizeof(Running) / 4;
  const auto cell = [&](int warp, int i) -> float& {
    return exchange[((warp - 1) * FLOATS + i) * GROUP + threadIdx.x % GROUP];
  };
  __syncthreads();
  if (key_warp > 0) {
#pragma unroll
    for (int i = 0; i < 2; ++i) cell(key_warp, i) = state.top[i], cell(key_warp, 2 + i) = state.total[i];
#pragma unroll
    for (int i = 0; i < 8 * VALUE_16; ++i) cell(key_warp, 4 + i) = state.out[i / 4][i % 4];
  }
  __syncthreads();
  if (key_warp > 0) return;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    float peak = MINUS_INFINITY;
#pragma unroll
    for (int warp = 1; warp < KEY_WARPS; ++warp) peak = fmaxf(peak, cell(warp, r));
    const float base = state.raise(r, peak);
#pragma unroll
    for (int warp = 1; warp < KEY_WARPS; ++warp) {
      const float share = exp2_of((cell(warp, r) - base) * UNIT);
      state.total[r] += share * cell(warp, 2 + r);
#pragma unroll
      for (int j = 0; j < 4 * VALUE_16; ++j)
        state.out[j / 2][2 * r + j % 2] += share * cell(warp, 4 + j / 2 * 4 + 2 * r + j % 2);
    }
  }
}

#if MAY_SKIP

// Narrows the block's stages, which start at `first` and lie `stride` apart, to what the mask shows.
DEVICE void skip_hidden_keys(const Params& p, const Place& place, int& first, int& end, int stride,
                             int* bounds) {
  constexpr int SQUARES = STAGE_KEYS / 64;
  int low = end, high = first == 0;  // some key is read, so that a NaN in a query shows
  for (int i = threadIdx.x, stage; (stage = first + i / SQUARES * stride) < end; i += THREADS) {
    const int key = stage + i % SQUARES * 64;
    u64 bits = 0;
    for (int row = 0; key < end && row < MASK_ROWS; ++row)
      bits |= *(const u64*)(mask_row(p, place.batch, place.head, row) + key / 16);
    if (key < end && end - key < 64) bits &= (1ULL << (end - key)) - 1;
    if (bits != 0) low = min(low, stage), high = key + 64 - __clzll(bits);
  }
  low = __reduce_min_sync(0xffffffff, low), high = __reduce_max_sync(0xffffffff, high);
  if (threadIdx.x % 32 == 0) bounds[threadIdx.x / 16] = low, bounds[threadIdx.x / 16 + 1] = high;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < THREADS / 32; ++warp)
    low = min(low, bounds[2 * warp]), high = max(high, bounds[2 * warp + 1]);
  __syncthreads();
  if (low < high) first = low;
  end = high;
}

#endif

#if MAY_SPLIT

DEVICE void store_split(const Params& p, const Running& state, const Place& place) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float total = across_lanes<4>(state.total[r], true);
    const int row = lane / 4 + 8 * r;
    if (row >= QUERIES) continue;
    float* to =
        split_at(p, (place.batch * HEADS + place.head) * QUERIES + row, blockIdx.x % (unsigned)SPLITS);
    if (lane % 4 == 0) to[VALUE_DIM] = state.top[r], to[VALUE_DIM + 1] = total;
#pragma unroll
    for (int j = 0; j < VALUE_DIM / 8; ++j) store_pack<2>(to + 8 * j + lane % 4 * 2, &state.out[j][2 * r]);
  }
}

#endif

KERNEL(kilnrt_attention, THREADS) {
  SIZED_AT_LAUNCH(Element, memory);
  Element* const stages = memory + BLOCK_QUERIES * KEY_PITCH;
  const int lane = threadIdx.x % 32;
  const int query_warp = threadIdx.x / 32 % QUERY_WARPS;
  const int key_warp = threadIdx.x / 32 / QUERY_WARPS;
  const Place place(p, SPLITS);
  const int batch = place.batch, head = place.head, first_query = place.first_query;
  const int query = first_query + 16 * query_warp;
  const int stride = SPLITS * STAGE_KEYS;
  int first_key = blockIdx.x % (unsigned)SPLITS * STAGE_KEYS, seen_keys = place.seen_keys;
  PagedRows<KEY_PITCH> keys;
  PagedRows<VALUE_PITCH> values;
  const auto look_up = [&](int key) {
    keys.look_up(p, batch, key, place.seen_keys), values.look_up(p, batch, key, place.seen_keys);
  };
  const auto copy_stage = [&](unsigned i) {
    const int key = first_key + i * stride;
    if (key >= seen_keys) return;
    Element* to = stages + i % STAGES * STAGE_ELEMENTS;
    const bool passes = READS_ONCE && (i64)seen_keys * (gridDim.x / (unsigned)SPLITS) > MOST_KEYS_KEPT;
    copy_rows<STAGE_KEYS, HEAD_DIM, KEY_PITCH>(
        to, key, seen_keys, [&](I i) { return key_row(p, batch, head, i); }, keys.found(), passes);
    copy_rows<STAGE_KEYS, VALUE_DIM, VALUE_PITCH>(
        to + STAGE_KEYS * KEY_PITCH, key, seen_keys, [&](I i) { return value_row(p, batch, head, i); },
        values.found(), passes);
    look_up(key + stride);
  };
  let_next_kernel_start();
  wait_for_inputs();
  copy_rows<BLOCK_QUERIES, HEAD_DIM, KEY_PITCH>(memory, first_query, QUERIES,
                                                [&](int i) { return query_row(p, batch, head, i); });
  look_up(first_key);
#if MAY_SKIP
  const int looked_up = first_key;
  if (SKIPS) skip_hidden_keys(p, place, first_key, seen_keys, stride, (int*)stages);
  if (first_key != looked_up) look_up(first_key);
#endif
#pragma unroll 1
  for (int i = 0; i < AHEAD; ++i) {
    copy_stage(i);
    end_group_of_copies();
  }

  Running state = {{MINUS_INFINITY, MINUS_INFINITY}};
  unsigned queries[HEAD_DIM_16][4];
#pragma unroll 1
  for (unsigned i = 0; (int)(first_key + i * stride) < seen_keys; ++i) {
    const int key = first_key + i * stride + key_warp * WARP_KEYS;
    Masks masks;
    const Corner corner{batch, head, query, key};
    load_masks(p, masks, corner, true, false);
    wait_for_groups<AHEAD - 1>();
    __syncthreads();
    if (AHEAD < STAGES) copy_stage(i + AHEAD);
    end_group_of_copies();
    if (i == 0) {
#pragma unroll
      for (int d = 0; d < HEAD_DIM_16; ++d) {
        load_fragment(queries[d],
                      memory + (16 * query_warp + lane % 16) * KEY_PITCH + 16 * d + lane / 16 * 8);
      }
    }
    if (query >= QUERIES || key >= seen_keys || (CAUSAL && key > query + 15)) continue;
    const Element* stage = stages + i % STAGES * STAGE_ELEMENTS;
    attend(p, state, queries, stage + key_warp * WARP_KEYS * KEY_PITCH,
           stage + STAGE_KEYS * KEY_PITCH + key_warp * WARP_KEYS * VALUE_PITCH, masks, corner);
  }
  wait_for_copies();
  if (KEY_WARPS > 1) pool_key_warps(state, (float*)memory, key_warp);
  if (key_warp > 0) return;
#if MAY_SPLIT
  if (SPLITS > 1) return store_split(p, state, place);
#endif
  store_results(p, state.out, state.total, batch, head, query);
}
