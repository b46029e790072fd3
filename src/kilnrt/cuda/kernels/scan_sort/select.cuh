// One round of a top-k. A block takes a span of a row, and passes on its first KEPT entries in order. The
// next round does the same with those, until one block has a whole row's and writes the positions.
//
// Teams of neighbouring threads each find their first entry. The KEPT-th of those is a bound that few more
// than KEPT entries are within, and only these are sorted. There are at least twice KEPT teams.

constexpr int SPAN = THREADS * ITEMS, TEAM_SIZE = THREADS / TEAMS;
// An entry is a key and then a position, so no two are equal, and none is this.
constexpr u64 ABSENT = ~0ULL;

KERNEL(kilnrt_select, THREADS) {
  SHARED u64 firsts[TEAMS], bound, shortlist[KEPT * TEAM_SIZE * ITEMS];
  SHARED int listed;
  const unsigned spans = (LENGTH + SPAN - 1) / SPAN, span = blockIdx.x % spans;
  const i64 row = blockIdx.x / spans;
  const int thread = threadIdx.x, start = span * SPAN + thread, left = (int)LENGTH - start;
  const i64 at = row * LENGTH + start;
  if (thread == 0) bound = ABSENT - 1, listed = 0;
  let_next_kernel_start();
  wait_for_inputs();

  u64 own[ITEMS], first = ABSENT;
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    const int i = item * THREADS;
    const u64 entry = IS_FIRST ? (u64)key_for<DESCENDING>(i < left ? INPUT[at + i] : 0) << 32 | (start + i)
                               : (i < left ? FROM[at + i] : 0);
    own[item] = i < left ? entry : ABSENT;
    first = fn_min(first, own[item]);
  }
  fold_across<TEAM_SIZE, 1, THREADS, 1>(&first, [](u64 a, u64 b) { return fn_min(a, b); });
  if (thread % TEAM_SIZE == 0) firsts[thread / TEAM_SIZE] = first;
  __syncthreads();

  int before = 0;
#pragma unroll 16
  for (int team = 0; team < TEAMS; team += TEAM_SIZE) before += firsts[team + thread % TEAM_SIZE] < first;
  fold_across<TEAM_SIZE, 1, THREADS, 1>(&before, [](int a, int b) { return a + b; });
  if (before == KEPT - 1 && first != ABSENT && thread % TEAM_SIZE == 0) bound = first;
  __syncthreads();

  const u64 last = bound;
  int within = 0;
#pragma unroll
  for (const u64 entry : own) within += entry <= last;
  int place = within > 0 ? atomicAdd(&listed, within) : 0;
#pragma unroll
  for (const u64 entry : own) {
    if (entry <= last) shortlist[place++] = entry;
  }
  __syncthreads();

  const int count = listed;
#pragma unroll 1
  for (int i = thread; i < max(count, KEPT); i += THREADS) {
    const u64 entry = i < count ? shortlist[i] : ABSENT;
    int rank = max(i - count, 0);
#pragma unroll 8
    for (int other = 0; other < count; ++other) rank += shortlist[other] < entry;
    if (spans == 1 && rank < COUNT) OUTPUT[row * COUNT + rank] = (unsigned)entry;
    // The best of every span lie together, and so go to different teams.
    if (spans > 1 && rank < KEPT) TO[(row * KEPT + rank) * spans + span] = entry;
  }
}
