// One round of a top-k. A block takes a span of a row, and passes on its first KEPT entries in order. The
// next round does the same with those, until one block has a whole row's and writes the positions.

constexpr int SPAN = THREADS * ITEMS;
// An entry is a key and then a position, so no two are equal, and none is this.
constexpr u64 ABSENT = ~0ULL;

KERNEL(kilnrt_select, THREADS) {
  SHARED u64 bound, shortlist[KEPT * ITEMS];
  SHARED int listed;
  const unsigned spans = (LENGTH + SPAN - 1) / SPAN, span = blockIdx.x % spans;
  const i64 row = blockIdx.x / spans;
  if (threadIdx.x == 0) listed = 0;
  let_next_kernel_start();
  wait_for_inputs();

  u64 own[ITEMS], first = ABSENT;
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    const unsigned i = span * SPAN + item * THREADS + threadIdx.x;
    const i64 at = row * LENGTH + (i < LENGTH ? i : 0);
    const u64 entry = IS_FIRST ? (u64)key_for<DESCENDING>(INPUT[at]) << 32 | i : FROM[at];
    own[item] = i < LENGTH ? entry : ABSENT;
    first = own[item] < first ? own[item] : first;
  }
  // KEPT threads have an entry within this bound, and the others none. Most of them have only one.
  if (rank_in_block<THREADS>(first) == KEPT - 1) bound = first == ABSENT ? ABSENT - 1 : first;
  __syncthreads();
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    if (own[item] <= bound) shortlist[atomicAdd(&listed, 1)] = own[item];
  }
  __syncthreads();

  for (int i = threadIdx.x; i < max(listed, KEPT); i += THREADS) {
    const u64 entry = i < listed ? shortlist[i] : ABSENT;
    int rank = max(i - listed, 0);
#pragma unroll 8
    for (int other = 0; other < listed; ++other) rank += shortlist[other] < entry;
    if (spans == 1 && rank < COUNT) OUTPUT[row * COUNT + rank] = (unsigned)entry;
    // The best of every span lie together, and so go to different threads.
    if (spans > 1 && rank < KEPT) TO[(row * KEPT + rank) * spans + span] = entry;
  }
}
