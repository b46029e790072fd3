// The running softmax of the tensor-core attention kernels. A warp has 16 queries and WARP_KEYS keys at a
// time, dealt out to its threads as the tensor cores leave a product.
// The generator defines the constants, the mask, and the address of each row of the result.

using Scores = float[WARP_KEYS / 8][4];
using Sums = float[PADDED_VALUE_DIM / 8][4];
using Weights = unsigned[WARP_KEYS / 16][4];

// What a thread knows of its two query rows, eight apart.
struct Running {
  float top[2], total[2];
  Sums out;

  // Moves to the maximum `peak`, and gives what is to be subtracted from scores before exp.
  DEVICE float raise(int r, float peak) {
    peak = fmaxf(peak, top[r]);
    const float base = peak == MINUS_INFINITY ? 0 : peak;
    const float shrink = exp2_of((top[r] - base) * UNIT);
    top[r] = peak;
    total[r] *= shrink;
#pragma unroll
    for (int j = 0; j < PADDED_VALUE_DIM / 4; ++j) out[j / 2][2 * r + j % 2] *= shrink;
    return base;
  }
};

// Where a warp's scores begin.
struct Corner {
  int batch, head, query, key;

  DEVICE int row(const Params& p, int r) const {
    if (QUERIES_FILL_WARPS) return min(query, (int)QUERIES - 16) + (int)threadIdx.x % 32 / 4 + 8 * r;
    return min(query + (int)threadIdx.x % 32 / 4 + 8 * r, (int)QUERIES - 1);
  }
};

constexpr int MASK_RUN = WARP_KEYS % 64 == 0 ? 64 : WARP_KEYS % 32 == 0 ? 32 : 16;  // keys to a load
constexpr int MASK_BITS = MASK_RUN == 16 ? 16 : 32;                                 // keys to a register

// For the thread's two rows.
struct Masks {
#if MASK_IS_PACKED
  unsigned bits[2][WARP_KEYS / MASK_BITS];
#endif
#if MASK_HAS_CODE
  MaskLoads loads;
#endif
};

// Unless the queries are `fresh`, the masks still hold whatever is the same for all keys. If a tile is
// `known` to hide nothing, its bits are not needed.
DEVICE void load_masks(const Params& p, Masks& masks, const Corner& corner, bool fresh, bool is_known) {
#if MASK_IS_PACKED
#pragma unroll
  for (int i = 0; i < 2 * WARP_KEYS / MASK_RUN; ++i) {
    if (is_known) break;
    const int key = corner.key + i / 2 * MASK_RUN;
    const short* from = mask_row(p, corner.batch, corner.head, corner.row(p, i % 2)) + (unsigned)key / 16;
    u64 bits = ~0ULL;
    if (key < KEYS)
      bits = MASK_RUN == 64 ? *(const u64*)from : MASK_RUN == 32 ? *(const unsigned*)from : *from;
    masks.bits[i % 2][i / 2 * (MASK_RUN / MASK_BITS)] = (unsigned)bits;
    if (MASK_RUN == 64) masks.bits[i % 2][i / 2 * 2 + 1] = bits >> 32;
  }
#endif
#if MASK_HAS_CODE
  fetch_mask(p, masks.loads, corner.batch, corner.head, corner.row(p, 0), corner.row(p, 1),
             (unsigned)corner.key / KEY_STEP, fresh);
#endif
}

#if MASK_IS_PACKED

DEVICE bool shows_all(const Masks& masks) {
  unsigned all = ~0U;
#pragma unroll
  for (int i = 0; i < 2 * WARP_KEYS / MASK_BITS; ++i) all &= masks.bits[i % 2][i / 2];
  return __all_sync(0xffffffff, MASK_BITS == 16 ? (short)all == -1 : all == ~0U);
}

DEVICE bool shows(const Masks& masks, int score) {
  const int column = score / 4 * 8 + score % 2;
  const unsigned own = masks.bits[score % 4 / 2][column / MASK_BITS] >> threadIdx.x % 4 * 2;
  return (own & 1U << column % MASK_BITS) != 0;
}

#else

DEVICE bool shows_all(const Masks&) { return true; }
DEVICE bool shows(const Masks&, int) { return true; }

#endif

// Most of a warp's tiles hide nothing.
DEVICE void apply_masks(const Params& p, Scores& scores, const Masks& masks, const Corner& corner,
                        bool is_known) {
  const bool hides = !is_known && !shows_all(masks);
#if MASK_HAS_CODE
  // Where minus infinity is added to a hidden score, a NaN or an infinity there spoils the row.
  float hidden[2] = {MINUS_INFINITY, MINUS_INFINITY};
  if (hides && !HIDES_NAN) {
#pragma unroll
    for (int i = 0; i < WARP_KEYS / 2; ++i)
      hidden[i % 4 / 2] = fmaf(scores[i / 4][i % 4], SCALE, hidden[i % 4 / 2]);
  }
  apply_mask(p, masks.loads, corner.batch, corner.head, corner.row(p, 0), corner.row(p, 1),
             (unsigned)corner.key / KEY_STEP, scores[0]);
  if (hides) {
#pragma unroll
    for (int i = 0; i < WARP_KEYS / 2; ++i) {
      if (!shows(masks, i)) scores[i / 4][i % 4] = hidden[i % 4 / 2];
    }
  }
#else
  if (hides) {
#pragma unroll
    for (int i = 0; i < WARP_KEYS / 2; ++i)
      scores[i / 4][i % 4] = masked(scores[i / 4][i % 4], shows(masks, i));
  } else {
#pragma unroll
    for (int i = 0; i < WARP_KEYS / 2; ++i) scores[i / 4][i % 4] = masked(scores[i / 4][i % 4], true);
  }
#endif
}

// Hides the keys that do not exist, and those that causal attention does not see.
DEVICE void hide_beyond_edge(const Params& p, Scores& scores, const Corner& corner) {
  const int lane = threadIdx.x % 32;
  if (corner.key + WARP_KEYS <= KEYS && !(CAUSAL && corner.key + WARP_KEYS - 1 > corner.query)) return;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int end = CAUSAL ? fn_min<int>(KEYS, corner.query + lane / 4 + 8 * r + 1) : (int)KEYS;
    const int seen = end - corner.key - lane % 4 * 2;
#pragma unroll
    for (int j = 0; j < WARP_KEYS / 4; ++j) {
      if (j / 2 * 8 + j % 2 >= seen) scores[j / 2][2 * r + j % 2] = MINUS_INFINITY;
    }
  }
}

DEVICE float peak_of(const Scores& scores, int r) {
  float peak = scores[0][2 * r];
#pragma unroll
  for (int j = 1; j < WARP_KEYS / 4; ++j) peak = fmaxf(peak, scores[j / 2][2 * r + j % 2]);
  return peak;
}

DEVICE void round_weights(const Scores& scores, Weights& weights) {
#pragma unroll
  for (int i = 0; i < WARP_KEYS / 4; ++i)
    weights[i / 4][i % 4] = pair_of(Element{}, scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
}

// Gives the left operand of the product with the values.
DEVICE void weigh(const Params& p, Running& state, Scores& scores, const Masks& masks, const Corner& corner,
                  Weights& weights) {
  apply_masks(p, scores, masks, corner, false);
  hide_beyond_edge(p, scores, corner);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float base = state.raise(r, across_lanes<4>(peak_of(scores, r), false));
#pragma unroll
    for (int j = 0; j < WARP_KEYS / 4; ++j) {
      float& score = scores[j / 2][2 * r + j % 2];
      score = exp2_of(SCORES_ARE_HUGE ? (score - base) * UNIT : fmaf(score, UNIT, -base * UNIT));
      state.total[r] += score;
    }
  }
  round_weights(scores, weights);
}

// Neighbouring threads swap pairs first, so that a quad fills whole sectors.
DEVICE void store_results(const Params& p, const Sums& out, const float (&total)[2], int batch, int head,
                          int query) {
  const int lane = threadIdx.x % 32;
  const bool is_odd = lane % 2 == 1;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float share = share_of(p, across_lanes<4>(total[r], true));
    const int row = query + lane / 4 + 8 * r;
    Pack<Element, 4> runs[(VALUE_DIM + 8) / 16];
#pragma unroll
    for (int j = 0; j < VALUE_DIM / 8; j += 2) {
      const int next = j + 1 < VALUE_DIM / 8 ? j + 1 : j;
      const unsigned first = pair_of(Element{}, out[j][2 * r] * share, out[j][2 * r + 1] * share);
      const unsigned second = pair_of(Element{}, out[next][2 * r] * share, out[next][2 * r + 1] * share);
      const unsigned other = from_lane_xor(is_odd ? first : second, 1);
      runs[j / 2] = {{is_odd ? other : first, is_odd ? second : other}};
    }
    if (row >= QUERIES) continue;
    Element* to = out_row(p, batch, head, row) + 8 * is_odd + lane % 4 / 2 * 4;
#pragma unroll
    for (int column = 0; column < VALUE_DIM; column += 16) {
      if (column + 8 < VALUE_DIM || !is_odd) *(Pack<Element, 4>*)(to + column) = runs[column / 16];
    }
  }
}
