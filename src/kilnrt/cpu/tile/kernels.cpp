#include "kilnrt/cpu/tile/kernels.h"

namespace kilnrt::cpu {
namespace {

using kernel::Kernel;

bool is_dynamic(const Expr& variable) { return !variable.extent().is_constant(); }

// The points of the kernel for each position along `axis`.
Expr points_beside(const Kernel& kernel, const Expr& axis) {
  Expr points = kernel::points_of(kernel.row);
  for (const Expr& other : kernel.axes) points = points * (other == axis ? 1 : other.extent());
  return points;
}

}  // namespace

std::unique_ptr<Operation> make_kernel(const Kernel& given, int threads) {
  if (kernel::points_of(given.axes) == 0) return nullptr;
  const Kernel kernel = split_divided_axes(coalesce(given));
  const Dependence axes(kernel);
  const Tiling tiling = choose_tiling(kernel, axes);
  const auto tiles_in = [&](const Shape& shape) {
    int64_t count = 1;
    for (const int axis : axes.of_shape(shape)) count *= divide_up(axes.extent(axis), tiling.step_of(axis));
    return count;
  };
  threads = is_ordered(kernel) ? 1 : team_for(tiling.cycles, threads);
  const int64_t tiles = tiles_in(kernel.axes);
  const bool divides_rows =
      tiles < 2 * int64_t{threads} && tiles % threads != 0 && tiles_in(kernel.row) >= 16;
  const Schedule schedule = divides_rows ? Schedule::rows : Schedule::tiles;
  return make_operation(compile_tiles(kernel, axes, tiling, schedule), schedule, threads);
}

std::optional<SmallKernel> SmallKernel::of(const Kernel& given) {
  if (is_static(kernel::extents_of(given.axes)) || is_ordered(given)) return std::nullopt;
  Kernel kernel = split_divided_axes(coalesce(given));
  const auto place = std::ranges::find_if(kernel.axes, is_dynamic) - kernel.axes.begin();
  if (place == std::ssize(kernel.axes)) return std::nullopt;
  const Expr dynamic = kernel.axes[place];
  // Larger rows have other tilings when they are few.
  constexpr int64_t most_points = 1 << 17, most_other_points = 4096;
  const Expr other_points = points_beside(kernel, dynamic);
  if (!other_points.is_constant() || other_points == 0 || other_points.value() > most_other_points ||
      has_own_extents(kernel))
    return std::nullopt;

  const Expr longest = Expr::variable(most_points / other_points.value());
  kernel = substitute(kernel, {{dynamic, longest}});
  kernel.axes.insert(kernel.axes.begin() + place, longest);
  kernel = split_divided_axes(std::move(kernel));
  const Dependence axes(kernel);
  const int axis = axes.number_of(longest);
  if (axis == kernel::none) return std::nullopt;
  const Tiling tiling = choose_tiling(kernel, axes);
  const auto has_loop = [&](int number) { return axes.extent(number) > tiling.step_of(number); };
  // The axis needs a loop to shorten, and must not be that of the vectors if another could be.
  if (!has_loop(axis) || (tiling.x == axis && axes.count() > 1)) return std::nullopt;
  for (const Expr& term : terms_with_sizes(kernel)) {
    const AxisSet used = axes.of_index(term);
    if (used.contains(tiling.x) || used.contains(tiling.y)) return std::nullopt;
  }

  SmallKernel result;
  result.extent_ = dynamic.extent();
  for (int outer = 0; outer < axis; ++outer) result.loop_ += has_loop(outer);
  result.program_ = compile_tiles(kernel, axes, tiling, Schedule::tiles);
  // So little data is in the cache already.
  for (Loop& loop : result.program_.loops) {
    for (Instruction& instruction : loop.body) instruction.access.lookahead = 0;
  }
  result.cycles_ = tiling.cycles;
  return result;
}

std::unique_ptr<Operation> SmallKernel::at(const SymbolValues& sizes, int threads) const {
  const int64_t extent = evaluate(extent_, sizes), longest = program_.loops[loop_].extent;
  if (extent <= 0 || extent > longest) return nullptr;
  TileProgram program = program_;
  program.loops[loop_].extent = extent;
  program.set_arguments(sizes);
  const double cycles = cycles_ * static_cast<double>(extent) / static_cast<double>(longest);
  return make_operation(std::move(program), Schedule::tiles, team_for(cycles, threads));
}

}  // namespace kilnrt::cpu
