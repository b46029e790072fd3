// A kernel as a launch of its own.
#include "kilnrt/cuda/kernels/generators.h"
#include "kilnrt/cuda/kernels/loops/transposition.h"
#include "kilnrt/cuda/kernels/loops/writer.h"

namespace kilnrt::cuda {
namespace {

using kernel::Kernel;

Launch write(const Kernel& kernel, const Geometry& g, const Setting& setting) {
  const char* entry = kernel.row.empty() ? "kilnrt_points" : "kilnrt_rows";
  Source source(setting);
  source.line("KERNEL(", entry, ", ", g.threads, ") {\nlet_next_kernel_start();\nwait_for_inputs();");
  const Expr blocks = write_for_grid(source, kernel, g);
  source.line("}");
  return source.finish(entry, blocks, g.threads);
}

std::optional<Kernel> tiled_if_large(const Kernel& kernel, const Setting& setting) {
  return is_large(kernel, setting) ? in_tiles(kernel) : std::nullopt;
}

}  // namespace

Launch loop_launch(const Kernel& kernel, const Setting& setting) {
  const Kernel joined = coalesce(kernel);
  const Kernel ordered = tiled_if_large(joined, setting).value_or(joined);
  return write(ordered, choose_geometry(ordered, setting), setting);
}

Candidates loop_candidates(const Kernel& kernel, const Setting& setting) {
  Candidates candidates;
  const auto offer = [&](const char* prefix, const Kernel& ordered, const Geometry& g) {
    candidates.push_back({str(prefix, "loops ", g.width, " wide, ", g.parts, " a row, ", g.threads,
                              " threads, ", kept_rounds(ordered, g, setting), " rounds"),
                          [ordered, g, &setting] { return Tactic{{write(ordered, g, setting)}}; }});
  };
  const Kernel joined = coalesce(kernel);
  if (const auto tiled = tiled_if_large(joined, setting))
    offer("tiled ", *tiled, choose_geometry(*tiled, setting));
  for (const Geometry& g : geometries_for(joined, setting)) offer("", joined, g);
  return candidates;
}

}  // namespace kilnrt::cuda
