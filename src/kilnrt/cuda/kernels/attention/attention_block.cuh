// What every attention kernel does with its block: find its queries, bring rows into shared memory, and
// total a row of weights.

#define MINUS_INFINITY bit_cast<float>(0xff800000)

// The last queries go first, because causal attention takes longest for them.
struct Place {
  int batch, head, first_query, seen_keys;

  // Neighbouring blocks take the same queries if the keys have several `splits`.
  DEVICE Place(const Params& p, unsigned splits = 1) {
    const unsigned query_blocks = (QUERIES + BLOCK_QUERIES - 1) / BLOCK_QUERIES;
    batch = BLOCK / splits / query_blocks / (unsigned)HEADS;
    head = BLOCK / splits / query_blocks % (unsigned)HEADS;
    first_query = (query_blocks - 1 - blockIdx.x / splits % query_blocks) * BLOCK_QUERIES;
    seen_keys = CAUSAL ? fn_min<int>(KEYS, first_query + BLOCK_QUERIES) : (int)KEYS;
  }
};

// A thread copies 16 bytes at a time. The last 16 of a PITCH are spare: they keep neighbouring rows in
// different banks.
template <int PITCH>
constexpr int RUNS_IN = PITCH * sizeof(Element) / 16 - 1;

// Starts to copy COUNT rows from row `first` on, with zeros beyond `limit` rows and LENGTH columns.
// `found` has the rows' places, if the thread has looked them up. With `passes`, L2 drops the rows first.
template <int COUNT, int LENGTH, int PITCH, typename RowAt>
DEVICE void copy_rows(Element* to, int first, int limit, RowAt row_at, const I* found = nullptr,
                      bool passes = false) {
  constexpr int RUN = 16 / sizeof(Element);
  constexpr int RUNS = RUNS_IN<PITCH>;
#pragma unroll
  for (int start = 0; start < COUNT * RUNS; start += THREADS) {
    const unsigned i = start + threadIdx.x;
    if (COUNT * RUNS % THREADS != 0 && i >= COUNT * RUNS) break;
    const int row = i / RUNS;
    const int column = i % RUNS * RUN;
    const bool exists = first + row < limit && column < LENGTH;
    const int own = exists ? first + row : 0;
    const Element* from = row_at(found ? found[start / THREADS] : own) + (exists ? column : 0);
    if (ALIGNED && passes) {
      start_passing_copy(to + row * PITCH + column, from, exists);
    } else if (ALIGNED) {
      start_copy(to + row * PITCH + column, from, exists);
    } else {
      for (int j = 0; j < RUN; ++j) to[row * PITCH + column + j] = exists ? from[j] : Element{};
    }
  }
}

// The sum or the maximum over WIDTH neighbouring threads.
template <int WIDTH>
DEVICE float across_lanes(float x, bool sum) {
#pragma unroll
  for (int mask = 1; mask < WIDTH; mask *= 2)
    x = sum ? x + from_lane_xor(x, mask) : fmaxf(x, from_lane_xor(x, mask));
  return x;
}

// A query that sees no key gives zeros, unless the model spelled out a softmax that gives NaN.
DEVICE float share_of(const Params& p, float total) {
  return total == 0 && !(BLIND_IS_NAN && KEYS > 0) ? 0
         : sizeof(Element) == 2                    ? quotient_of(1, total)
                                                   : 1 / total;
}
