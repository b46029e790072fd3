// A bitonic sort of rows that are padded to PADDED entries, a power of two. A launch merges runs of RUN
// entries: either by the one exchange at DISTANCE, through the workspace, or by all the exchanges that
// stay within a block. The first launch reads the input and the last one writes the positions.

struct Entry {
  u64 key;
  i64 position;  // breaks ties, which makes the sort stable
};

DEVICE void exchange(Entry& a, Entry& b, bool rising) {
  if ((a.key != b.key ? a.key > b.key : a.position > b.position) != rising) return;
  const Entry first = a;
  a = b;
  b = first;
}

// The first of the two entries that pair number `i` compares.
DEVICE i64 lower_of(i64 i, i64 distance) { return 2 * i - (i & (distance - 1)); }

KERNEL(kilnrt_sort, THREADS) {
  constexpr int SPAN = 2 * THREADS;
  SHARED Entry entries[SPAN];
  let_next_kernel_start();
  wait_for_inputs();
  const i64 row = (i64)blockIdx.x * SPAN / PADDED;
  const i64 start = (i64)blockIdx.x * SPAN % PADDED;
  Entry* kept = (Entry*)WORKSPACE + row * PADDED;
  if (DISTANCE >= SPAN) {
    const i64 i = lower_of(start / 2 + threadIdx.x, DISTANCE);
    exchange(kept[i], kept[i + DISTANCE], (i & RUN) == 0);
    return;
  }
  for (i64 i = start + threadIdx.x; i < start + SPAN; i += THREADS) {
    if (RUN > SPAN) {
      entries[i - start] = kept[i];
    } else {
      entries[i - start] = {i < LENGTH ? key_for<DESCENDING>(INPUT[row * LENGTH + i]) : ~0ULL, i};
    }
  }
  __syncthreads();
  for (i64 run = RUN > SPAN ? RUN : 2; run <= RUN; run *= 2) {
    for (int distance = run > SPAN ? THREADS : run / 2; distance > 0; distance /= 2) {
      const i64 i = lower_of(threadIdx.x, distance);
      exchange(entries[i], entries[i + distance], ((start + i) & run) == 0);
      __syncthreads();
    }
  }
  for (i64 i = start + threadIdx.x; i < start + SPAN; i += THREADS) {
    if (RUN < PADDED) {
      kept[i] = entries[i - start];
    } else if (i < COUNT) {
      OUTPUT[row * COUNT + i] = entries[i - start].position;
    }
  }
}
