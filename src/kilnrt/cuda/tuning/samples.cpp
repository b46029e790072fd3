#include "kilnrt/cuda/tuning/samples.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "kilnrt/base/error.h"

namespace kilnrt::cuda {
namespace {

using Standing = Sample::Standing;

constexpr size_t most_points = 2048;
constexpr size_t most_samples = 64;
constexpr int64_t longest_axis = 1 << 18;
constexpr double most_work = 39;  // as a power of two: about two milliseconds on tensor cores
constexpr double most_bytes = 1 << 29;

// The ends of the range, and four even steps to each doubling between them.
std::vector<int64_t> ladder_of(const Expr& symbol) {
  const Range range = symbol.range();
  const int64_t low = std::clamp<int64_t>(0, range.min, range.max);
  const int64_t high = std::clamp(longest_axis, low, range.max);
  std::set<int64_t> values = {low, high};
  for (int64_t power = 1; power < longest_axis; power *= 2) {
    for (const int quarters : {4, 5, 6, 7}) values.insert(std::clamp(power * quarters / 4, low, high));
  }
  return {values.begin(), values.end()};
}

// Every combination of the symbols' ladders, or a seeded choice of them if there are too many.
std::vector<SymbolValues> grid_of(const Shape& symbols) {
  std::vector<std::vector<int64_t>> ladders;
  size_t count = 1;
  for (const Expr& symbol : symbols)
    count = std::min(count * ladders.emplace_back(ladder_of(symbol)).size(), most_points);
  std::mt19937 random;
  std::vector<SymbolValues> points(count);
  for (size_t i = 0; i < count; ++i) {
    size_t rest = i;
    for (size_t axis = 0; axis < symbols.size(); rest /= ladders[axis++].size()) {
      const size_t rung = count == most_points && i > 0 ? random() : rest;
      points[i][symbols[axis]] = ladders[axis][rung % ladders[axis].size()];
    }
  }
  return points;
}

struct Point {
  Sample sample;
  Position position;
  double work;
  bool is_huge;
};

// Nothing if the problem has no results there.
std::optional<Point> point_at(const Problem& problem, const SymbolValues& sizes,
                              const Shape& conditions) try {
  if (evaluate(problem.results, sizes) <= 0) return std::nullopt;
  double bytes = 0;
  for (const kernel::Buffer& buffer : problem.buffers) {
    const std::vector<int64_t> shape = evaluate(buffer.type.shape, sizes);
    if (std::ranges::any_of(shape, [](int64_t size) { return size < 0; })) return std::nullopt;
    if (!is_static(buffer.type.shape))
      bytes +=
          std::accumulate(shape.begin(), shape.end(), 1.0 * size_of(buffer.type.dtype), std::multiplies{});
  }
  const Position position = position_of(problem, sizes);
  const double work = work_at(position);
  return Point{{sizes, all_hold(conditions, sizes) ? Standing::likely : Standing::doubtful},
               position,
               work,
               work > most_work || bytes > most_bytes};
} catch (const Error&) {
  return std::nullopt;  // a size overflowed
}

// The first of each bucket, with buckets as fine as `most_samples` allows. In a bounded range the
// largest sizes take most of the time, so theirs are finer.
std::vector<Sample> thin_out(const std::vector<Point>& points, bool is_bounded) {
  for (double per_doubling = 2;; per_doubling *= 0.8) {
    std::set<std::pair<bool, std::vector<int>>> buckets;
    std::vector<Sample> samples;
    for (const Point& point : points) {
      const bool is_large = is_bounded && point.work > points.front().work - 4;
      if (buckets.emplace(is_large, bucket_of(point.position, is_large ? 3 * per_doubling : per_doubling))
              .second)
        samples.push_back(point.sample);
    }
    if (samples.size() <= most_samples || per_doubling < 0.01) return samples;
  }
}

bool is_within(const Expr& index, const kernel::Buffer& buffer, const SymbolValues& sizes) {
  return index.range().min >= 0 && index.range().max < evaluate(count_of(buffer.type.shape), sizes);
}

}  // namespace

std::vector<Sample> samples_of(const Problem& problem, const std::vector<Guard>& guards) {
  if (problem.is_static())
    return problem.results.value() > 0 ? std::vector<Sample>(1) : std::vector<Sample>();
  std::set<Expr, ExprOrder> symbols(problem.symbols.begin(), problem.symbols.end());
  Shape conditions;
  for (const Guard& guard : guards) {
    const Shape used = symbols_of(guard.condition);
    if (std::ranges::find_first_of(used, problem.symbols) == used.end()) continue;
    conditions.push_back(guard.condition);
    symbols.insert(used.begin(), used.end());
  }

  std::vector<Point> points;
  for (const SymbolValues& sizes : grid_of({symbols.begin(), symbols.end()})) {
    if (auto point = point_at(problem, sizes, conditions)) points.push_back(std::move(*point));
  }
  if (points.empty()) return {};
  const auto is_doubtful = [](const Point& point) { return point.sample.standing == Standing::doubtful; };
  if (!std::ranges::all_of(points, is_doubtful)) std::erase_if(points, is_doubtful);
  std::ranges::stable_sort(points, std::greater{}, &Point::work);
  points.back().is_huge = false;
  std::erase_if(points, [](const Point& point) { return point.is_huge; });
  const auto is_bounded = [](const Expr& symbol) { return symbol.range().max <= longest_axis; };
  std::vector<Sample> samples = thin_out(points, std::ranges::all_of(problem.symbols, is_bounded));

  // The ladders are round numbers, which some tactics need. One sample stands for all the others.
  SymbolValues odd = samples[samples.size() / 2].sizes;
  for (auto& [symbol, value] : odd) value -= value % 2 == 0 && value > symbol.range().min ? 1 : 0;
  if (const auto point = point_at(problem, odd, conditions); point && !is_doubtful(*point))
    samples.push_back(point->sample);
  return samples;
}

bool can_run(const Problem& problem, const Sample& sample) {
  if (sample.standing != Standing::likely) return sample.standing == Standing::given;
  // A branch may count on what its parent plan has checked.
  const kernel::Step step = specialize(problem.step, sample.sizes);
  bool fits = true;
  const auto check = [&](kernel::BufferId buffer, const Expr& index) {
    fits &= buffer == kernel::none || is_within(index, problem.buffers[buffer], sample.sizes);
  };
  for (const kernel::View& view : views_of(step)) {
    Shape index;
    for (const Expr& size : view.sizes) index.push_back(Expr::variable(size));
    if (count_of(view.sizes) != 0) check(view.buffer, view.offset + dot(index, view.strides));
  }
  if (const kernel::Kernel* code = code_of(step)) {
    for (const kernel::Node& node : code->nodes) {
      if (node.kind == kernel::Node::Kind::load && node.mask == kernel::none) check(node.buffer, node.index);
    }
    for (const kernel::Store& store : code->stores) {
      if (store.mask == kernel::none) check(store.buffer, store.index);
    }
  }
  return fits;
}

Position position_of(const Problem& problem, const SymbolValues& sizes) {
  Position position;
  for (const Expr& extent : problem.extents)
    position.push_back(std::log2(std::max(static_cast<double>(evaluate(extent, sizes)), 0.5)));
  return position;
}

double work_at(const Position& position) { return std::accumulate(position.begin(), position.end(), 0.0); }

// What suits a larger size wastes some threads. What suits a smaller one may not serve at all.
double distance(const Position& sample, const Position& wanted) {
  double total = 0;
  for (size_t i = 0; i < sample.size(); ++i)
    total += std::max(sample[i] - wanted[i], 2 * (wanted[i] - sample[i]));
  return total;
}

std::vector<int> bucket_of(const Position& position, double per_doubling) {
  std::vector<int> bucket;
  for (const double size : position)
    bucket.push_back(static_cast<int>(std::ceil(size * per_doubling - 1e-6)));
  return bucket;
}

}  // namespace kilnrt::cuda
