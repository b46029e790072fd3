// Scans and sorts along rows.
#include <algorithm>

#include "kilnrt/cuda/codegen/source.h"
#include "kilnrt/cuda/kernels/generators.h"

namespace kilnrt::cuda {
namespace {

constexpr int64_t widest_span = 2048;

Source with_rows(const kernel::View& x, const kernel::View& out, int threads, const Setting& setting) {
  Source source(setting);
  source.define("THREADS", threads);
  source.define("LENGTH", source.parameter(x.sizes[1]));
  source.define("INPUT", source.address(x));
  source.define("OUTPUT", source.address(out));
  return source;
}

Tactic scan_tactic(const kernel::Scan& scan, int threads, const Setting& setting) {
  // Eager sums float32 in float64 on the CPU, and a long running sum needs it.
  const DType sum = is_float(scan.x.dtype) ? DType::f64 : scan.x.dtype;
  Source source = with_rows(scan.x, scan.out, threads, setting);
  source.define("ITEMS", 8);
  source.define("FOLD", str("fn_", name_of(scan.fn)));
  source.define("IDENTITY", literal_text(identity_of(scan.fn, sum), sum));
  source.line("using Sum = ", stored_type(sum), ";\n", device_file("scan"));
  return {{source.finish("kilnrt_scan", scan.x.sizes[0], threads)}};
}

Source with_keys(const kernel::Sort& sort, int threads, const Setting& setting) {
  Source source = with_rows(sort.x, sort.out, threads, setting);
  source.define("COUNT", source.parameter(sort.out.sizes[1]));
  source.define("DESCENDING", sort.descending);
  source.line(device_file("sort_keys"));
  return source;
}

Tactic rank_tactic(const kernel::Sort& sort, int span, const Setting& setting) {
  const int parts = span > 32 ? 4 : 1;
  Source source = with_keys(sort, span * parts, setting);
  source.define("PARTS", parts);
  source.line(device_file("rank"));
  return {
      {source.finish("kilnrt_rank", sort.x.sizes[0], span * parts)}, 0, {less(sort.x.sizes[1], span + 1)}};
}

// A block sorts `span` entries. Longer rows take a launch for each exchange between blocks.
Tactic sort_tactic(const kernel::Sort& sort, int64_t span, const Setting& setting) {
  constexpr int entry_bytes = 16;
  const Expr& rows = sort.x.sizes[0];
  const Expr& length = sort.x.sizes[1];
  const int64_t longest = span < widest_span ? span : std::min(length.range().max, int64_t{1} << 40);
  Expr padded = span;
  for (int64_t run = span; run < longest; run *= 2) padded = padded + run * less(run, length);

  const int threads = static_cast<int>(span / 2);
  Source source = with_keys(sort, threads, setting);
  source.define("PADDED", source.parameter(padded));
  source.define("WORKSPACE", source.buffer(setting.workspace(), DType::u8));
  source.define("RUN", source.parameter(0));
  source.define("DISTANCE", source.parameter(0));
  source.line(device_file("sort"));
  Launch launch = source.finish("kilnrt_sort", floordiv(rows * padded, span), threads);

  Tactic tactic{{}, less(span, length) * rows * padded * entry_bytes, {less(length, longest + 1)}};
  const Expr blocks = launch.blocks;
  for (int64_t run = span; run == span || run / 2 < longest; run *= 2) {
    if (run > span) launch.blocks = less(run / 2, length) * blocks;
    for (int64_t distance = run / 2; distance >= span / 2; distance /= 2) {
      std::ranges::copy(Shape{run, distance}, launch.numbers.end() - 2);
      tactic.actions.emplace_back(launch);
    }
  }
  return tactic;
}

}  // namespace

Candidates scan_candidates(const kernel::Scan& scan, const Setting& setting) {
  const int64_t length = setting(scan.x.sizes[1]);
  const int threads = length <= 256 ? 32 : length <= 4096 ? 128 : 1024;
  return {{str("scan by ", threads), [&, threads] { return scan_tactic(scan, threads, setting); }}};
}

Candidates sort_candidates(const kernel::Sort& sort, const Setting& setting) {
  const auto within = [&](int64_t span) { return setting.may_assume(less(sort.x.sizes[1], span + 1)); };
  for (const int span : {32, 64, 128, 256}) {
    if (within(span))
      return {{str("ranks of ", span), [&, span] { return rank_tactic(sort, span, setting); }}};
  }
  const int64_t span = within(512) ? 512 : widest_span;
  return {{str("bitonic sort of ", span), [&, span] { return sort_tactic(sort, span, setting); }}};
}

}  // namespace kilnrt::cuda
