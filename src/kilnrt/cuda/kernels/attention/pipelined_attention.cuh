// Attention for many queries on Hopper, after FlashAttention-3.
//
// A persistent block takes tiles of BLOCK_QUERIES queries. Its producer warp finds the blocks of keys that
// each tile sees, and hands them to the consumer warpgroups as one stream of jobs. In one job a consumer
// issues the scores of its keys and the product of the weights before with their values, and works out the
// softmax while that runs. The stream does not pause between tiles, and the consumers issue in turn
// (ping-pong), so the tensor cores always have work.
//
// In PyTorch a NaN or an infinity spoils even the queries that it is hidden from. So every key is read by
// some tile, a result that is not finite is noted in DOUBTS, and a second launch, which CHECKS those, then
// does the work again without skipping.
// The generator defines the constants, `first_score`, `score`, `mix` and where each head lies.

constexpr int KEY_BOXES = (HEAD_DIM + 63) / 64;
constexpr int VALUE_BOXES = (VALUE_DIM + 63) / 64;
constexpr int QUERY_BOX_BYTES = BLOCK_QUERIES * 128;
constexpr int BOX_BYTES = WARP_KEYS * 128;
constexpr int CONSUMER_WARPS = 4 * WARPGROUPS;

struct alignas(16) Job {
  // Bit w of the flags says that the mask hides nothing from warpgroup w.
  enum : unsigned { FIRST = 16, SECOND_SLOT = 32, END = 64 };
  unsigned flags;
  int key, first_query;
  unsigned head;  // counted through the batch
};

struct Shared {
  unsigned base;
  DEVICE unsigned queries(int slot) const { return base + slot * KEY_BOXES * QUERY_BOX_BYTES; }
  DEVICE unsigned keys(int slot) const { return queries(QUERY_SLOTS) + slot * KEY_BOXES * BOX_BYTES; }
  DEVICE unsigned values(int slot) const { return keys(STAGES) + slot * VALUE_BOXES * BOX_BYTES; }
  DEVICE unsigned job(int slot) const { return values(STAGES) + sizeof(Job) * slot; }
  DEVICE unsigned keys_filled(int slot) const { return job(STAGES) + 8 * slot; }
  DEVICE unsigned values_filled(int slot) const { return keys_filled(STAGES + slot); }
  DEVICE unsigned keys_emptied(int slot) const { return keys_filled(2 * STAGES + slot); }
  DEVICE unsigned values_emptied(int slot) const { return keys_filled(3 * STAGES + slot); }
};

// --- The producer

// The last queries go first, because they see most keys, for as many heads as the L2 cache holds.
DEVICE Job tile_at(const Params& p, unsigned i) {
  const unsigned heads = BATCH * HEADS, down = (QUERIES + BLOCK_QUERIES - 1) / BLOCK_QUERIES;
  const unsigned section = min((unsigned)SECTION, heads);
  const unsigned first_head = i / (section * down) * section;
  const unsigned within = i - first_head * down, across = SECTION == 1 ? 1 : min(section, heads - first_head);
  const unsigned head = first_head + within % across;
  return {Job::FIRST, 0, (int)(down - 1 - within / across) * BLOCK_QUERIES,
          p.backwards ? heads - 1 - head : head};
}

#if HAS_SUMMARY

// What the mask does to the tile's queries in the 64 keys of `square`. Bit w is set if it hides none from
// warpgroup w, and the sign if it hides all from all.
DEVICE int marks_of(const Params& p, const Job& tile, int square) {
  int marks = 1 << 31 | (1 << WARPGROUPS) - 1;
#pragma unroll
  for (int w = 0; w < WARPGROUPS; ++w) {
    const int row = fn_min<int>(tile.first_query + 64 * w, QUERIES - 1) / 64;
    if (64 * square >= KEYS) continue;
    const int mark = summary_row(p, tile.head / (unsigned)HEADS, tile.head % (unsigned)HEADS,
                                 row)[square * SUMMARY_STRIDE];
    marks &= ~((mark != ALL_HIDDEN) << 31 | (mark != ALL_SHOWN) << w);
  }
  return marks;
}

// Moves on to the next keys before `end` that the tile must read.
DEVICE void find_keys(const Params& p, Job& job, int end) {
  const int lane = threadIdx.x % 32;
#if MAY_SKIP
  // The tiles share out all the keys along the diagonal, which most masks show anyway.
  const float slope = __fdividef((float)KEYS, 64.0f * QUERIES);
  const int own_first = min(__float2int_rn(job.first_query * slope), (end - 1) / 64);
  const int own_end = max(__float2int_rn((job.first_query + BLOCK_QUERIES) * slope), own_first + 1);
  const bool is_last = job.first_query + BLOCK_QUERIES >= QUERIES;
  for (; SKIPS && job.key < end; job.key += 32 * 64) {
    const int square = job.key / 64 + lane;
    const bool is_own = square >= own_first && (square < own_end || is_last);
    if (const unsigned wanted = __ballot_sync(0xffffffff, marks_of(p, job, square) >= 0 || is_own)) {
      job.key += 64 * (__ffs(wanted) - 1);
      break;
    }
  }
#endif
  const int marks = marks_of(p, job, job.key / 64 + min(lane, WARP_KEYS / 64 - 1));
  job.flags |= __reduce_and_sync(0xffffffff, marks) & 15;
}

#else

DEVICE void find_keys(const Params&, Job&, int) {}

#endif

template <int BOXES, int BYTES>
DEVICE void copy_rows(const Params& p, unsigned to, unsigned barrier, const TensorMap& map, int row,
                      unsigned head, unsigned sharers) {
#pragma unroll
  for (int box = 0; box < BOXES; ++box)
    copy_box(to + box * BYTES, barrier, map, 64 * box, row, head % (unsigned)HEADS / sharers,
             head / (unsigned)HEADS);
}

struct Producer {
  Shared shared;
  unsigned position = 0;                 // counts jobs
  unsigned tile_ends[QUERY_SLOTS] = {};  // the positions after the last tiles, the oldest first
  int value_key;                         // of the job before
  unsigned value_head;

  DEVICE void send(const Params& p, const Job& job) {
    const int slot = position % STAGES, parity = position / STAGES % 2 ^ 1;
    const bool is_first = job.flags & Job::FIRST;
    barrier_wait(shared.keys_emptied(slot), parity);
    // A slot of queries is free when the last keys of its tile are.
    if (const unsigned last = tile_ends[0] - 1; is_first && tile_ends[0] > 0 && last + STAGES > position)
      barrier_wait(shared.keys_emptied(last % STAGES), last / STAGES % 2);
    const bool speaks = threadIdx.x % 32 == 0;
    if (const unsigned filled = shared.keys_filled(slot); speaks) {
      asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(shared.job(slot)), "r"(job.flags),
                   "r"(job.key), "r"(job.first_query), "r"(job.head)
                   : "memory");
      const bool has_keys = !(job.flags & Job::END);
      barrier_expect(filled, KEY_BOXES * (has_keys * BOX_BYTES + is_first * QUERY_BOX_BYTES));
      if (is_first) {
        copy_rows<KEY_BOXES, QUERY_BOX_BYTES>(p, shared.queries((job.flags & Job::SECOND_SLOT) != 0), filled,
                                              p.map0, job.first_query, job.head, 1);
      }
      if (has_keys)
        copy_rows<KEY_BOXES, BOX_BYTES>(p, shared.keys(slot), filled, p.map1, job.key, job.head,
                                        HEADS_A_GROUP);
    }
    __syncwarp();
    barrier_wait(shared.values_emptied(slot), parity);
    if (const unsigned filled = shared.values_filled(slot); speaks) {
      barrier_expect(filled, position > 0 ? VALUE_BOXES * BOX_BYTES : 0);
      if (position > 0)
        copy_rows<VALUE_BOXES, BOX_BYTES>(p, shared.values(slot), filled, p.map2, value_key, value_head,
                                          HEADS_A_GROUP);
    }
    __syncwarp();
    value_key = job.key, value_head = job.head;
    ++position;
  }

  // Blocks take tiles forwards and backwards in turn, which evens out lengths that fall.
  DEVICE void run(const Params& p) {
    const unsigned tiles = BATCH * HEADS * ((QUERIES + BLOCK_QUERIES - 1) / BLOCK_QUERIES);
    for (unsigned round = 0;; ++round) {
      const unsigned i = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
      if (i >= tiles) break;
      Job job = tile_at(p, i);
      const int end = CAUSAL ? fn_min<int>(KEYS, job.first_query + BLOCK_QUERIES) : (int)KEYS;
      job.flags |= round % QUERY_SLOTS * Job::SECOND_SLOT;
#pragma unroll 1
      for (;; job.key += WARP_KEYS, job.flags &= Job::SECOND_SLOT) {
        find_keys(p, job, end);
        if (job.key >= end) break;
        send(p, job);
      }
      tile_ends[0] = tile_ends[QUERY_SLOTS - 1];
      tile_ends[QUERY_SLOTS - 1] = position;
    }
    send(p, {Job::END});
  }
};

// --- The consumers

// Shallow heads are bound by exp. Their warpgroups spread out better if a turn lasts until the scores are in.
constexpr bool HOLDS_TURN = WARPGROUPS > 2 && !MASK_HAS_CODE;

DEVICE void wait_for_turn(int warpgroup) {
  asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup) : "memory");
}

DEVICE void pass_turn(int warpgroup) {
  asm volatile("bar.arrive %0, 256;" ::"r"(warpgroup == WARPGROUPS - 1 ? 1 : 2 + warpgroup) : "memory");
}

// Offsets are added to the lower word alone, which keeps them in uniform registers.
DEVICE u64 matrix_beyond(unsigned address, int bytes, int box_bytes = 16) {
  return matrix_at<128>(0) >> 32 << 32 |
         (unsigned)((address >> 4 & 0x3fff) + (bytes >> 4) + (box_bytes >> 4 << 16));
}

DEVICE void issue_scores(Scores& scores, unsigned queries, unsigned keys) {
  first_score(scores[0], matrix_beyond(queries, 0), matrix_beyond(keys, 0));
#pragma unroll
  for (int d = 16; d < HEAD_DIM; d += 16) {
    score(scores[0], matrix_beyond(queries, d / 64 * QUERY_BOX_BYTES + d % 64 * 2),
          matrix_beyond(keys, d / 64 * BOX_BYTES + d % 64 * 2));
  }
  wgmma_commit();
}

DEVICE void issue_mix(Sums& out, const Weights& weights, unsigned values) {
#pragma unroll
  for (int j = 0; j < WARP_KEYS / 16; ++j)
    mix(out[0], weights[j], matrix_beyond(values, j * 16 * 128, BOX_BYTES));
  wgmma_commit();
}

DEVICE Job receive(Shared shared, int slot, int parity) {
  barrier_wait(shared.keys_filled(slot), parity);
  Job job;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(job.flags), "=r"(job.key), "=r"(job.first_query), "=r"(job.head)
               : "r"(shared.job(slot))
               : "memory");
  return job;
}

// Tells the compiler that all the warp's threads have the same value.
template <typename T>
DEVICE T uniform(T x) {
  return __shfl_sync(0xffffffff, x, 0);
}

// An offset is rounded, and beyond this the largest weight could be far from 1.
DEVICE bool is_huge(float offset) { return SCORES_ARE_HUGE && !(fabsf(offset) < 0x1p20f); }

// What rounding left out of the offset for this base. A huge base is subtracted first, and exactly.
DEVICE float residue_of(float base) {
  const float product = fn_mul(base, UNIT);
  return !SCORES_ARE_HUGE || is_huge(product) ? 0 : fmaf(base, UNIT, -product);
}

// Turns scores into weights. The base follows a row's maximum only when a weight would pass 2^SLACK, which
// is seldom. Says whether it did, and so whether the sums have to `shrink`.
DEVICE bool exponentiate(Running& state, Scores& scores, float (&shrink)[2]) {
  constexpr float SLACK = 4;
  float peak[2], offset[2];
  bool is_steady = true;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    peak[r] = peak_of(scores, r);
    offset[r] = -state.top[r] * UNIT;
    is_steady &= fmaf(peak[r], UNIT, offset[r]) <= SLACK && !is_huge(offset[r]);
  }
  const bool moves = !__all_sync(0xffffffff, is_steady);
  if (moves) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float top = fmaxf(across_lanes<4>(peak[r], false), state.top[r]);
      const float base = top == MINUS_INFINITY ? 0 : top;
      shrink[r] = exp2_of((state.top[r] - base) * UNIT + (residue_of(base) - residue_of(state.top[r])));
      state.top[r] = top;
      state.total[r] *= shrink[r];
      offset[r] = -base * UNIT, peak[r] = 0;
      if (is_huge(offset[r])) offset[r] = 0, peak[r] = base;
    }
    if (SCORES_ARE_HUGE && !__all_sync(0xffffffff, peak[0] == 0 && peak[1] == 0)) {
#pragma unroll
      for (int i = 0; i < WARP_KEYS / 2; ++i) scores[i / 4][i % 4] -= peak[i % 4 / 2];
    }
  }
#pragma unroll
  for (int i = 0; i < WARP_KEYS / 2; ++i) {
    float& score = scores[i / 4][i % 4];
    score = exp2_of(fmaf(score, UNIT, offset[i % 4 / 2]));
    state.total[i % 4 / 2] += score;
  }
  return moves;
}

// Stores a tile's results, and says whether the thread's are all finite.
DEVICE bool finish(const Params& p, const Sums& out, const float (&total)[2], const Corner& corner) {
  store_results(p, out, total, corner.batch, corner.head, corner.query);
  float sum = total[0] + total[1];
#pragma unroll
  for (int j = 0; MAY_SKIP && j < VALUE_DIM / 4; ++j) sum += out[j / 2][j % 2];
  return sum - sum == 0;
}

DEVICE void consume(const Params& p, Shared shared, int warpgroup) {
  const bool speaks = threadIdx.x % 32 == 0;
  const int own_query = uniform(threadIdx.x / 32 * 16);
  Running state = {};
  Weights weights = {};  // so the first job mixes nothing of use, while it would wait anyway
  Masks masks;
  Corner corner = {0, 0, -1};
  int slot = 0, parity = 0;
  bool is_finite = true;
  if (warpgroup == WARPGROUPS - 1) pass_turn(warpgroup);
  Job job = receive(shared, slot, parity);
  unsigned flags = uniform(job.flags);
#pragma unroll 1
  do {
    const bool is_first = flags & Job::FIRST, is_shown = HAS_SUMMARY && flags >> warpgroup & 1;
    const Corner before = corner;
    if (is_first) {
      const unsigned head = uniform(job.head);
      corner = {(int)(head / (unsigned)HEADS), (int)(head % (unsigned)HEADS),
                uniform(job.first_query) + own_query};
    }
    corner.key = uniform(job.key);
    load_masks(p, masks, corner, is_first, is_shown);
    Scores scores;
    barrier_wait(shared.values_filled(slot), parity);
    wait_for_turn(warpgroup);
    pin_fragments(state.out), pin_fragments(weights);
    wgmma_fence();
    issue_scores(scores, shared.queries((flags & Job::SECOND_SLOT) != 0) + warpgroup * 64 * 128,
                 shared.keys(slot));
    issue_mix(state.out, weights, shared.values(slot));
    if (!HOLDS_TURN) pass_turn(warpgroup);
    // This wait is over already. It keeps the assembler from using the mask's loads before the products
    // start.
    if (MASK_HAS_CODE) barrier_wait(shared.keys_filled(slot), parity);
    wgmma_wait<1>();
    pin_fragments(scores);
    if (speaks) barrier_arrive(shared.keys_emptied(slot));

    const float finished[2] = {state.total[0], state.total[1]};
    if (is_first) state.top[0] = state.top[1] = MINUS_INFINITY, state.total[0] = state.total[1] = 0;
    apply_masks(p, scores, masks, corner, is_shown);
    hide_beyond_edge(p, scores, corner);
    if (HOLDS_TURN) pass_turn(warpgroup);
    float shrink[2];
    const bool shrinks = exponentiate(state, scores, shrink);
    pin_fragments(scores);
    const unsigned values_emptied = shared.values_emptied(slot);
    if (++slot == STAGES) slot = 0, parity ^= 1;
    // Its loop also keeps the assembler from moving the wait for the sums above the softmax.
    job = receive(shared, slot, parity);
    wgmma_wait<0>();
    pin_fragments(state.out), pin_fragments(weights);
    if (speaks) barrier_arrive(values_emptied);
    round_weights(scores, weights);

    if (is_first) {
      if (before.query >= 0) is_finite &= finish(p, state.out, finished, before);
      // With a zero that it could see, the assembler would keep two copies of the sums.
#pragma unroll
      for (int i = 0; i < VALUE_DIM / 2; ++i)
        asm volatile("and.b32 %0, %0, %1;" : "+f"(state.out[i / 4][i % 4]) : "r"(flags & Job::END));
    } else if (shrinks) {
#pragma unroll
      for (int i = 0; i < VALUE_DIM / 2; ++i) state.out[i / 4][i % 4] *= shrink[i % 4 / 2];
    }
    flags = uniform(job.flags);
  } while (!(flags & Job::END));
  barrier_wait(shared.values_filled(slot), parity);
  wait_for_turn(warpgroup);
  pin_fragments(state.out), pin_fragments(weights);
  wgmma_fence();
  issue_mix(state.out, weights, shared.values(slot));
  if (warpgroup < WARPGROUPS - 1) pass_turn(warpgroup);
  wgmma_wait<0>();
  pin_fragments(state.out);
  is_finite &= finish(p, state.out, state.total, corner);
#if MAY_SKIP
  const bool has_doubts = !__all_sync(0xffffffff, is_finite);
  if (SKIPS && speaks) DOUBTS[blockIdx.x * CONSUMER_WARPS + threadIdx.x / 32] = has_doubts;
#endif
}

KERNEL(kilnrt_attention, THREADS, 1) {
  extern __shared__ __align__(1024) char memory[];
  const Shared shared{(unsigned)__cvta_generic_to_shared(memory)};
  const int warpgroup = __shfl_sync(0xffffffff, threadIdx.x / 128, 0);
  if (threadIdx.x == 0) {
    prefetch_map(p.map0), prefetch_map(p.map1), prefetch_map(p.map2);
    for (int slot = 0; slot < 2 * STAGES; ++slot) {
      barrier_init(shared.keys_filled(slot), 1);
      barrier_init(shared.keys_emptied(slot), CONSUMER_WARPS);
    }
    publish_barriers();
  }
  __syncthreads();
  let_next_kernel_start();
  wait_for_inputs();
#if MAY_SKIP
  if (CHECKS) {
    int doubts = 0;
    for (unsigned i = threadIdx.x; i < gridDim.x * WARPGROUPS; i += THREADS) {
      const auto four = load_pack<4>(DOUBTS + 4 * i);
      doubts |= four[0] | four[1] | four[2] | four[3];
    }
    if (!__syncthreads_or(doubts)) return;
  }
#endif
  if (warpgroup == WARPGROUPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(WARPGROUPS == 2 ? 40 : 32));
    if (threadIdx.x % 128 < 32) Producer{shared}.run(p);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
    consume(p, shared, warpgroup);
  }
}
