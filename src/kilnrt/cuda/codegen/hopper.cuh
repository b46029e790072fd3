// Hopper's asynchronous machinery: barriers, TMA, clusters and wgmma.
// Shared memory is named by its 32-bit address.

struct alignas(64) TensorMap {
  u64 opaque[16];
};

DEVICE void barrier_init(unsigned barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void barrier_arrive(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void barrier_arrive_in_block(int rank, unsigned barrier) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(barrier) : "r"(rank));
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void barrier_expect(unsigned barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// A new barrier counts as having just finished a phase of parity 1.
DEVICE void barrier_wait(unsigned barrier, int parity) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      " @!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

DEVICE void copy_box(unsigned to, unsigned barrier, const TensorMap& map, int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2, {%3, %4}], "
      "[%1];" ::"r"(to),
      "r"(barrier), "l"(&map), "r"(x), "r"(y)
      : "memory");
}

DEVICE void copy_box(unsigned to, unsigned barrier, const TensorMap& map, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%2, {%3, %4, %5}], [%1];" ::"r"(to),
      "r"(barrier), "l"(&map), "r"(x), "r"(y), "r"(z)
      : "memory");
}

DEVICE void copy_box(unsigned to, unsigned barrier, const TensorMap& map, int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%2, {%3, %4, %5, %6}], [%1];" ::"r"(to),
      "r"(barrier), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

DEVICE void copy_box(unsigned to, unsigned barrier, const TensorMap& map, int x, int y, int z, int w, int v) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%2, {%3, %4, %5, %6, %7}], [%1];" ::"r"(to),
      "r"(barrier), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(v)
      : "memory");
}

// To the same address, and the same barrier, in both blocks of a cluster.
DEVICE void copy_box_to_pair(unsigned to, unsigned barrier, const TensorMap& map, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%2, {%3, %4, %5}], [%1], %6;" ::"r"(to),
      "r"(barrier), "l"(&map), "r"(x), "r"(y), "r"(z), "h"((unsigned short)3)
      : "memory");
}

DEVICE void copy_box_to_pair(unsigned to, unsigned barrier, const TensorMap& map, int x, int y, int z, int w,
                             int v) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%2, {%3, %4, %5, %6, %7}], [%1], %8;" ::"r"(to),
      "r"(barrier), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(v), "h"((unsigned short)3)
      : "memory");
}

DEVICE void prefetch_box(const TensorMap& map, int x, int y, int z, int w, int v) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map), "r"(x),
               "r"(y), "r"(z), "r"(w), "r"(v));
}

DEVICE void prefetch_box(const TensorMap& map, int x, int y, int z) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(x), "r"(y),
               "r"(z));
}

// One tap (dx, dy) of the windows that follow the one whose corner is at (x, y) in `image`.
DEVICE void copy_windows(unsigned to, unsigned barrier, const TensorMap& map, int channel, int x, int y,
                         int image, unsigned short dx, unsigned short dy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%2, {%3, %4, %5, %6}], [%1], {%7, %8};" ::"r"(to),
      "r"(barrier), "l"(&map), "r"(channel), "r"(x), "r"(y), "r"(image), "h"(dx), "h"(dy)
      : "memory");
}

DEVICE void copy_windows(unsigned to, unsigned barrier, const TensorMap& map, int channel, int x, int y,
                         int z, int image, unsigned short dx, unsigned short dy, unsigned short dz) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%2, {%3, %4, %5, %6, %7}], [%1], {%8, %9, %10};" ::"r"(to),
      "r"(barrier), "l"(&map), "r"(channel), "r"(x), "r"(y), "r"(z), "r"(image), "h"(dx), "h"(dy), "h"(dz)
      : "memory");
}

// A warp's 16 by 16 halves, as products leave them. Lane i gives the address of row i % 16, column i / 16
// * 8.
DEVICE void store_matrices(unsigned address, const unsigned (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }
DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

DEVICE void store_in_block(int rank, unsigned address, float a, float b) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  asm volatile("st.shared::cluster.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(a), "f"(b) : "memory");
}

// Describes rows of ROW_BYTES (32, 64 or 128), swizzled as TMA leaves them.
template <int ROW_BYTES>
DEVICE u64 matrix_at(unsigned address) {
  constexpr u64 swizzle = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
  return (address & 0x3ffff) >> 4 | 1 << 16 | (u64)(8 * ROW_BYTES >> 4) << 32 | swizzle << 62;
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of a register across the asynchronous products.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void pin(int& x) { asm volatile("" : "+r"(x)::"memory"); }
DEVICE void pin(unsigned& x) { asm volatile("" : "+r"(x)::"memory"); }

template <typename T, int N>
DEVICE void pin_fragments(T (&x)[N][4]) {
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) pin(x[i / 4][i % 4]);
}
