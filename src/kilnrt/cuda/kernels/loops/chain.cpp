// A chain as one launch, with a block for each slice and its locals in shared memory.
#include <algorithm>
#include <bit>
#include <map>
#include <utility>

#include "kilnrt/cuda/kernels/generators.h"
#include "kilnrt/cuda/kernels/loops/writer.h"
#include "kilnrt/cuda/kernels/scan_sort/scan_sort.h"

namespace kilnrt::cuda {
namespace {

using kernel::Chain;
using kernel::Kernel;
using kernel::Link;

// A larger block would not fit on an SM beside the kernels before and after it.
constexpr int most_threads = 512;
constexpr int threads_a_slice = 256;

int span_of(const kernel::Sort& sort) {
  return static_cast<int>(std::bit_ceil<uint64_t>(sort.x.sizes[1].value()));
}

class ChainWriter {
 public:
  ChainWriter(const Chain& chain, const Setting& setting)
      : chain_(chain), setting_(setting), source_(setting) {
    if (chain.slices > 1) return;
    std::map<int, int64_t> by_phase;
    int64_t most = 0;
    for (const Link& link : chain.links) most = std::max(most, by_phase[link.phase] += threads_of(link));
    threads_ = static_cast<int>(std::bit_ceil<uint64_t>(std::min<int64_t>(most, most_threads)));
  }

  Launch write() {
    const auto has = [&](std::string_view kind) {
      return std::ranges::any_of(chain_.links, [&](const Link& link) { return kind_of(link.step) == kind; });
    };
    if (has(kernel::Scan::kind)) source_.line(device_file("scan"));
    if (has(kernel::Sort::kind)) source_.line(device_file("sort_keys"), device_file("rank"));
    source_.line("KERNEL(kilnrt_chain, ", threads_, ", 2) {\nSIZED_AT_LAUNCH(char, locals);");
    source_.line("let_next_kernel_start();\nwait_for_inputs();\nconst I slice = BLOCK;");
    int64_t bytes = 0;
    for (const kernel::BufferId id : chain_.locals) {
      const Type& type = setting_.buffers[id].type;
      source_.share(id, str("(locals + ", bytes, ")"));
      bytes += (count_of(type.shape).value() * size_of(type.dtype) + 63) / 64 * 64;
    }
    // The links of a phase start on different warps, so that small ones run side by side.
    int phase = 0;
    int64_t taken = 0;
    for (const Link& link : chain_.links) {
      if (std::exchange(phase, link.phase) != link.phase) source_.line("__syncthreads();"), taken = 0;
      write_link(link, str("(int)((threadIdx.x + ", threads_ - taken, ") % ", threads_, ")"));
      taken = (taken + threads_of(link)) % threads_;
    }
    source_.line("}");
    Launch launch = source_.finish("kilnrt_chain", chain_.slices, threads_);
    launch.shared_bytes = static_cast<int>(bytes);
    return launch;
  }

 private:
  // What a block does of the kernel.
  Kernel within_slice(Kernel kernel) const {
    if (chain_.slices > 1) kernel.axes.erase(kernel.axes.begin());
    return coalesce(kernel);
  }

  // In whole warps.
  int64_t threads_of(const Link& link) const {
    if (const auto* sort = std::get_if<kernel::Sort>(&link.step.work)) return std::max(span_of(*sort), 32);
    if (std::holds_alternative<kernel::Scan>(link.step.work)) return 32;
    const Kernel kernel = within_slice(*code_of(link.step));
    return (threads_wanted(kernel, geometry_in_block(kernel, threads_, setting_), setting_) + 31) / 32 * 32;
  }

  void write_link(const Link& link, const std::string& thread) {
    if (const auto* sort = std::get_if<kernel::Sort>(&link.step.work)) {
      // Sorts that are alike have the same shared memory.
      if (std::exchange(last_sort_phase_, link.phase) == link.phase) source_.line("__syncthreads();");
      return source_.line(rank_call(source_, *sort, "0", span_of(*sort)));
    }
    if (const auto* scan = std::get_if<kernel::Scan>(&link.step.work))
      return source_.line("if (", thread, " < 32) ", scan_call(source_, *scan, "0", 32));
    if (chain_.slices > 1) source_.rename(code_of(link.step)->axes[0], "slice");
    const Kernel kernel = within_slice(*code_of(link.step));
    const Geometry g = geometry_in_block(kernel, threads_, setting_);
    source_.line("if (", source_.index(link.guard), ") {");
    write_for_block(source_, kernel, g, g.parts > 32 ? "threadIdx.x" : thread);
    source_.line("}");
  }

  const Chain& chain_;
  const Setting& setting_;
  Source source_;
  int threads_ = chain_.slices > 1 ? threads_a_slice : most_threads;
  int last_sort_phase_ = -1;
};

}  // namespace

Candidates chain_candidates(const Chain& chain, const Setting& setting) {
  return {{"chain", [&] { return Tactic{{ChainWriter(chain, setting).write()}}; }}};
}

}  // namespace kilnrt::cuda
