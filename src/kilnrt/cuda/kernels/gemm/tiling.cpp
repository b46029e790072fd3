#include "kilnrt/cuda/kernels/gemm/tiling.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <utility>

#include "kilnrt/base/error.h"

namespace kilnrt::cuda {
namespace {

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

int64_t tiles_of(const GemmTiling& t, const GemmSize& size) {
  const int64_t down = divide_up(t.slide > 1 ? size.places : size.rows, int64_t{t.tile_m} * t.pair) * t.pair;
  return down * divide_up(size.columns, t.tile_n);
}

int64_t steps_of(const GemmTiling& t, const GemmSize& size) {
  return size.taps / t.slide * divide_up(size.channels, t.tile_k);
}

// Fills in what follows from the choices. False if it cannot run, or cannot be the best.
bool complete(GemmTiling& t, const GemmSize& size, const Gpu& gpu) {
  const bool ping_pong = t.schedule == Schedule::ping_pong;
  const bool has_finishers = t.schedule == Schedule::finishers;
  const int64_t channel_bytes = size.channels * size.element_bytes;
  int row_bytes = channel_bytes <= 32 ? 32 : channel_bytes <= 64 ? 64 : 128;
  if (size.groups > 1) {
    // A tile may not reach into the next group: an infinity there times a zero weight would be NaN.
    row_bytes = static_cast<int>(std::gcd(channel_bytes, 128));
    if (row_bytes < 32 || size.columns / size.groups % t.tile_n != 0) return false;
  }
  // Shorter rows are for stages of which too few would fit.
  const bool shortens = t.most_row_bytes < 128;
  if (shortens ? row_bytes <= t.most_row_bytes : size.terms > 1) return false;
  row_bytes = std::min(row_bytes, t.most_row_bytes);
  t.tile_k = row_bytes / size.element_bytes;
  t.loaded_rows = t.tile_m + (t.slide > 1 ? static_cast<int>(divide_up(size.halo, 8)) * 8 : 0);
  if (t.direct > 0 && (has_finishers || t.split > 1 || t.tile_n % (4 * t.direct * t.pair) != 0 ||
                       (size.taps > 1 && size.channels % t.tile_k != 0)))
    return false;
  const int64_t steps = steps_of(t, size);
  const int64_t tiles = tiles_of(t, size);
  const int sums = t.tile_m * t.tile_n / (ping_pong ? 128 : 128 * t.warpgroups) *
                   (size.terms > 1  ? 3
                    : size.promotes ? 2
                                    : 1);  // registers a thread
  const bool trades_registers = t.warpgroups == 2 && t.residents == 1 && sums > 64;
  t.threads = has_finishers ? 512 : trades_registers ? 384 : 128 * t.warpgroups + 32;
  const int registers =
      trades_registers ? 232 : 512 / static_cast<int>(divide_up(t.threads / 32 * int64_t{t.residents}, 4));
  if (sums + (size.promotes ? 40 : 56) > registers || steps < 2 * t.split - 1) return false;
  if (t.split > 1 && !size.sums_floats) return false;  // a cluster exchanges floats
  if (has_finishers && (t.residents > 1 || size.result_bytes != 2 || sums < 64 || sums > 128)) return false;
  // A cluster must lie within one group of SMs, which leaves some of each group unused.
  const int64_t usable = gpu.sms - (t.split > 2 ? 2 * t.split : 0);
  if (t.split > 1 &&
      (t.schedule != Schedule::shared || trades_registers || tiles * t.split > usable * t.residents))
    return false;
  if (t.pair > 1 &&
      (t.split > 1 || t.residents > 1 || t.warpgroups == 1 || t.tile_n < 96 || tiles < gpu.sms / 2))
    return false;

  const int64_t blocks = t.split > 1 ? tiles * t.split : std::min(tiles, int64_t{gpu.sms} * t.residents);
  if (ping_pong && tiles <= blocks) return false;
  if (t.residents > 2 && tiles <= int64_t{gpu.sms} * (t.residents - 1)) return false;
  t.chunk = t.tile_n % 64 == 0 && size.result_bytes == 2 ? 64 : t.tile_n % 32 == 0 ? 32 : 16;
  t.exchange_bytes = t.split > 1 ? static_cast<int>(divide_up(t.tile_m, t.split) | 1) * t.split * t.tile_n * 4
                     : t.direct > 0  ? 0
                     : has_finishers ? t.tile_m * (t.tile_n + 8) * size.result_bytes
                                     : t.warpgroups * 64 * (t.chunk + 8) * size.result_bytes;
  constexpr int reserved = 1024;  // by the system, for each block
  constexpr int barrier_bytes = 512;
  const int stage_bytes = (t.loaded_rows + t.slide * t.tile_n) * row_bytes * size.terms;
  const int room = (gpu.shared_bytes + reserved) / t.residents - reserved - barrier_bytes - t.exchange_bytes;
  if (shortens && size.terms == 1 && (room / stage_bytes >= 8 || t.residents > 1 || t.split > 1))
    return false;
  const int64_t useful = divide_up(steps, t.split) * (t.split > 1      ? 1
                                                      : size.rows_vary ? 4
                                                                       : divide_up(tiles, blocks));
  t.stages = static_cast<int>(std::min<int64_t>({room / stage_bytes, useful, 24}));
  t.shared_bytes = t.stages * stage_bytes + t.exchange_bytes + barrier_bytes;
  // If every tile read them again, a few small weights would keep one part of the L2 cache busy.
  const int input_bytes = t.loaded_rows * row_bytes;
  const int64_t weight_bytes = steps * t.slide * t.tile_n * row_bytes;
  const int64_t input_stages = std::min<int64_t>({(room - weight_bytes) / input_bytes, useful, 24});
  t.keeps_weights = t.split * t.pair * size.terms == 1 && 2 * tiles > 3 * blocks && !shortens &&
                    gpu.sms * int64_t{t.residents} % divide_up(size.columns, t.tile_n) == 0 &&
                    input_stages >= std::min<int64_t>(useful, 3);
  if (t.keeps_weights) {
    t.stages = static_cast<int>(input_stages);
    t.shared_bytes =
        t.stages * input_bytes + static_cast<int>(weight_bytes) + t.exchange_bytes + barrier_bytes;
  }
  // With room to spare, it is the same as the tiling with two residents.
  if (t.residents == 1 && !trades_registers && blocks == tiles * t.split &&
      2 * t.shared_bytes < gpu.shared_bytes && sums <= 32)
    return false;
  return t.stages >= std::min<int64_t>(useful, 3);
}

// Each tiling once for each value of one more choice.
void vary(std::vector<GemmTiling>& tilings, int GemmTiling::* choice, const std::set<int>& values) {
  for (GemmTiling t : std::exchange(tilings, {})) {
    for (const int value : values) t.*choice = value, tilings.push_back(t);
  }
}

}  // namespace

Expr GemmTiling::blocks(const Expr& places, int64_t columns, const Gpu& gpu) const {
  const Expr tiles = ceildiv(places, int64_t{tile_m} * pair) * divide_up(columns, tile_n);
  return split > 1 ? tiles * split : min(tiles, int64_t{gpu.sms} * residents / pair) * pair;
}

double GemmTiling::estimate(const GemmSize& size, const Gpu& gpu) const {
  const bool ping_pong = schedule == Schedule::ping_pong;
  const double area = tile_m * tile_n;
  const double row_bytes = tile_k * size.element_bytes;
  const auto steps = static_cast<double>(divide_up(steps_of(*this, size), split));
  const auto rounds = static_cast<double>(divide_up(tiles_of(*this, size) * split, gpu.sms));
  const double loaded_bytes =
      (loaded_rows + 1.0 * slide * tile_n / pair / (keeps_weights ? std::max(rounds / residents, 1.0) : 1)) *
      row_bytes * size.terms;
  const double products = slide * size.terms * (size.terms + 1) / 2.0;
  const double multiplying =
      products * tile_m / 64.0 * row_bytes / 32 * std::max(tile_n / 2.0, 16 + tile_n / 4.0);
  const double in_flight = stages * std::min<double>(residents, rounds);
  const double loading = std::max(loaded_bytes / 52, steps > stages ? 1000 / in_flight : 0);
  // Loads that keep up still cost power and stalls.
  const double main = steps * (std::max(multiplying, loading) + loaded_bytes / 520);
  // Whole sums of eight-bit operands take far more shared memory than the results that they become.
  const int staging = direct > 0 ? 2 : size.result_bytes == 4 * size.element_bytes ? 14 : 4;
  const double work = area / split * (size.epilogue_cost + staging);
  const double finishing = 300 + work / (ping_pong || warpgroups == 1 ? 64 : 100);
  const double joining = split > 1 ? 1300 + rounds * area / 2 : pair > 1 ? 300 : 0;
  const double overlapping = std::min<double>(rounds, residents * (ping_pong ? 2 : 1));
  const double each = schedule == Schedule::finishers ? std::max(main + 300, finishing)
                                                      : std::max(main, (main + finishing) / overlapping);
  // A block that leaves no room for the next kernel's keeps that one's weights from loading early.
  const double crowding = 2 * shared_bytes > gpu.shared_bytes ? 700 : 0;
  return (rounds - 1) * each + main + finishing + joining + crowding;
}

std::string GemmTiling::name(const GemmSize& size) const {
  constexpr const char* schedules[] = {" shared", " ping-pong", " finishers"};
  return str("wgmma ", tile_m, "x", tile_n,
             warpgroups == 1 ? " single" : schedules[static_cast<int>(schedule)], pair > 1 ? " paired" : "",
             slide > 1 ? " sliding" : "", direct > 0 ? " direct" : "",
             size.terms > 1         ? " in terms"
             : most_row_bytes < 128 ? " short"
                                    : "",
             " split ", split, " residents ", residents, keeps_weights ? " keeping weights" : "");
}

std::vector<GemmTiling> gemm_tilings(const GemmSize& size, const Gpu& gpu, size_t most) {
  using enum Schedule;
  std::vector<GemmTiling> all = {{64, 0, 1},
                                 {128, 0, 1},
                                 {128, 0, 2},
                                 {256, 0, 2},
                                 {512, 0, 2},
                                 {64, 0, 2, ping_pong},
                                 {128, 0, 2, ping_pong},
                                 {256, 0, 2, ping_pong},
                                 {128, 0, 2, finishers},

                                 {256, 0, 2, finishers},
                                 {512, 0, 2, finishers}};
  vary(all, &GemmTiling::tile_n, {16, 32, 48, 64, 80, 96, 128, 160, 192, 224, 256});
  std::erase_if(all, [&](const GemmTiling& t) {
    const int own_rows = t.schedule == ping_pong ? t.tile_m : t.tile_m / t.warpgroups;
    if (t.schedule == ping_pong && t.tile_n == 224) return true;  // it has no wide chunks
    // Tall tiles are for convolutions to few channels: only windows load so many rows at once.
    return t.tile_n >= size.columns + 32 || (t.tile_m > 64 && t.tile_m / 2 >= size.rows) ||
           own_rows * t.tile_n > 128 * 128 ||
           (own_rows > 128 && (!size.has_windows || t.tile_n < size.columns / size.groups));
  });
  vary(all, &GemmTiling::slide, {1, size.slide});
  vary(all, &GemmTiling::direct, {0, size.direct_width});
  // Most choices matter only with few tiles, or only with many.
  std::vector<GemmTiling> others = all;
  vary(all, &GemmTiling::pair, {1, 2});
  vary(all, &GemmTiling::most_row_bytes, {64, 128});
  vary(others, &GemmTiling::split, {1, 2, 3, 4, 6, 8});
  vary(others, &GemmTiling::residents, {1, 2, 3, 4});
  std::ranges::copy_if(others, std::back_inserter(all),
                       [](const GemmTiling& t) { return t.split * t.residents > 1; });
  std::vector<GemmTiling> open;
  for (GemmTiling& t : all) {
    if (!complete(t, size, gpu)) continue;
    t.cycles = t.estimate(size, gpu);
    open.push_back(t);
  }
  // The estimate is rough, so each choice makes those like it less attractive.
  std::vector<GemmTiling> chosen;
  while (chosen.size() < most && !open.empty()) {
    const auto best = std::ranges::min_element(open, {}, &GemmTiling::cycles);
    const GemmTiling pick = chosen.emplace_back(*best);
    open.erase(best);
    for (GemmTiling& t : open) {
      const bool same_kind = t.warpgroups == pick.warpgroups && t.schedule == pick.schedule &&
                             t.direct == pick.direct && (t.split > 1) == (pick.split > 1);
      if (same_kind) t.cycles *= t.tile_m == pick.tile_m && t.tile_n == pick.tile_n ? 1.12 : 1.05;
    }
  }
  return chosen;
}

}  // namespace kilnrt::cuda
