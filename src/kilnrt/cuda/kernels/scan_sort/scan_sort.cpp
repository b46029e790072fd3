#include "kilnrt/cuda/kernels/scan_sort/scan_sort.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "kilnrt/cuda/codegen/scalar.h"
#include "kilnrt/cuda/kernels/generators.h"

namespace kilnrt::cuda {
namespace {

constexpr int64_t widest_span = 2048;
// A top-k may keep this many, of a row whose positions fit in half an entry.
constexpr int64_t most_selected = 128, longest_selection = 1 << 30;

std::string row_of(Source& source, const kernel::View& view, const char* row) {
  return str(source.address(view), " + (i64)", row, " * ", source.parameter(view.sizes[1]));
}

// A block for each row.
Launch by_rows(Source& source, const char* entry, const std::string& call, const Expr& rows, int threads) {
  source.line("KERNEL(", entry, ", ", threads, ") {\nlet_next_kernel_start();\nwait_for_inputs();\n", call,
              "\n}");
  return source.finish(entry, rows, threads);
}

Tactic scan_tactic(const kernel::Scan& scan, int threads, const Setting& setting) {
  Source source(setting);
  source.line(device_file("scan"));
  return {{by_rows(source, "kilnrt_scan", scan_call(source, scan, "blockIdx.x", threads), scan.x.sizes[0],
                   threads)}};
}

Tactic rank_tactic(const kernel::Sort& sort, int span, const Setting& setting) {
  Source source(setting);
  source.line(device_file("sort_keys"), device_file("rank"));
  const std::string call = rank_call(source, sort, "blockIdx.x", span);
  return {
      {by_rows(source, "kilnrt_rank", call, sort.x.sizes[0], span)}, 0, {less(sort.x.sizes[1], span + 1)}};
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
  Source source(setting);
  source.define("THREADS", threads);
  source.define("LENGTH", source.parameter(length));
  source.define("COUNT", source.parameter(sort.out.sizes[1]));
  source.define("INPUT", source.address(sort.x));
  source.define("OUTPUT", source.address(sort.out));
  source.define("DESCENDING", sort.descending);
  source.define("PADDED", source.parameter(padded));
  source.define("WORKSPACE", source.buffer(setting.workspace(), DType::u8));
  source.define("RUN", source.parameter(0));
  source.define("DISTANCE", source.parameter(0));
  source.line(device_file("sort_keys"), device_file("sort"));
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

// Each round shortens the rows, through the workspace. A row takes as many of them as its length needs.
Tactic select_tactic(const kernel::Sort& sort, const Setting& setting) {
  constexpr int threads = 256, items = 16, span = threads * items, entry_bytes = 8;
  const Expr& rows = sort.x.sizes[0];
  const Expr& count = sort.out.sizes[1];
  const int64_t kept = std::clamp<int64_t>(count.range().max, 1, most_selected);
  Expr length = sort.x.sizes[1], is_needed = 1, from = 0, to = 0;
  int64_t longest = std::min(length.range().max, longest_selection);
  Tactic tactic{{}, 0, {less(length, longest + 1), less(count, kept + 1)}};
  while (true) {
    Source source(setting);
    const std::string entries = str("((u64*)", source.buffer(setting.workspace(), DType::u8), " + ");
    source.define("THREADS", threads);
    source.define("ITEMS", items);
    source.define("KEPT", kept);
    source.define("TEAMS", std::bit_ceil<uint64_t>(std::max<int64_t>(2 * kept, 32)));
    source.define("DESCENDING", sort.descending);
    source.define("IS_FIRST", tactic.actions.empty());
    source.define("LENGTH", source.parameter(length));
    source.define("COUNT", source.parameter(count));
    source.define("INPUT", source.address(sort.x));
    source.define("OUTPUT", source.address(sort.out));
    source.define("FROM", entries + source.parameter(from) + ")");
    source.define("TO", entries + source.parameter(to) + ")");
    source.line(device_file("sort_keys"), device_file("select"));
    const Expr spans = ceildiv(length, span);
    tactic.actions.emplace_back(source.finish("kilnrt_select", is_needed * rows * spans, threads));
    if (longest <= span) break;
    is_needed = less(span, length);
    length = spans * kept;
    longest = (longest + span - 1) / span * kept;
    from = std::exchange(to, to + is_needed * rows * length);
  }
  tactic.workspace_bytes = to * entry_bytes;
  return tactic;
}

}  // namespace

std::string scan_call(Source& source, const kernel::Scan& scan, const char* row, int threads) {
  // Eager sums float32 in float64 on the CPU, and a long running sum needs it.
  const DType sum = is_float(scan.x.dtype) ? DType::f64 : scan.x.dtype;
  const std::string input = row_of(source, scan.x, row), output = row_of(source, scan.out, row);
  return str("scan_row<", threads, ">(", input, ", ", output, ", ", source.index(scan.x.sizes[1]), ", ",
             literal_text(identity_of(scan.fn, sum), sum), ", [](auto a, auto b) { return ",
             fold_text(scan.fn, "a", "b"), "; });");
}

std::string rank_call(Source& source, const kernel::Sort& sort, const char* row, int span) {
  const std::string input = row_of(source, sort.x, row), output = row_of(source, sort.out, row);
  const std::string length = source.index(sort.x.sizes[1]);
  return str("rank_row<", span, ", ", sort.descending, ">(", input, ", ", output, ", ", length, ", ",
             source.index(sort.out.sizes[1]), ");");
}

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
  if (size_of(sort.x.dtype) == 4 && within(longest_selection) &&
      setting.may_assume(less(sort.out.sizes[1], most_selected + 1)))
    return {{"selection", [&] { return select_tactic(sort, setting); }}};
  const int64_t span = within(512) ? 512 : widest_span;
  return {{str("bitonic sort of ", span), [&, span] { return sort_tactic(sort, span, setting); }}};
}

}  // namespace kilnrt::cuda
