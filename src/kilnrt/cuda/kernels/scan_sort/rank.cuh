// Sorts a row of up to SPAN by counting, for each entry, those that go before it. That takes one barrier,
// where a bitonic sort takes dozens. Each warp sorts its own entries, which the others then search.

// How many of a warp's sorted keys are less than `key`, or also equal to it if they come first in the row.
template <typename Key>
DEVICE int count_before(const Key* sorted, Key key, bool comes_first) {
  const auto is_before = [&](int i) { return comes_first ? sorted[i] <= key : sorted[i] < key; };
  int count = 0;
#pragma unroll
  for (int step = 16; step > 0; step /= 2) count += is_before(count + step - 1) ? step : 0;
  return count + is_before(count);
}

template <int SPAN, bool IS_DESCENDING, typename T>
DEVICE void rank_row(const T* input, i64* output, int length, int count) {
  using Key = decltype(key_of(T{}));
  SHARED Key sorted[SPAN];
  const int own = threadIdx.x;
  const Key key = own < length ? key_for<IS_DESCENDING>(input[own]) : ~(Key)0;
  int rank = 0;
  if (own < SPAN || own < 32) {
#pragma unroll
    for (int mask = 1; mask < (SPAN < 32 ? SPAN : 32); ++mask) {
      const Key other = from_lane_xor(key, mask);
      rank += (own ^ mask) < own ? other <= key : other < key;
    }
  }
  if (SPAN > 32) {
    if (own < SPAN) sorted[own / 32 * 32 + rank] = key;
    __syncthreads();
    if (own >= SPAN) return;
#pragma unroll
    for (int turn = 32; turn < SPAN; turn += 32) {
      const int first = (own / 32 * 32 + turn) % SPAN;
      rank += count_before(sorted + first, key, first < own);
    }
  }
  if (own < length && rank < count) output[rank] = own;
}
