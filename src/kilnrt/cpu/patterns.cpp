#include "kilnrt/cpu/patterns.h"

#include <algorithm>
#include <unordered_map>

namespace kilnrt::cpu {
namespace {

using kernel::BufferId;
using kernel::Kernel;
using kernel::Node;
using kernel::Step;

Shape variables_of(const Kernel& kernel) {
  Shape variables = kernel.axes;
  variables.insert(variables.end(), kernel.row.begin(), kernel.row.end());
  for (const Node& node : kernel.nodes) {
    variables.insert(variables.end(), node.axes.begin(), node.axes.end());
    if (node.kind == Node::Kind::let) variables.push_back(node.index);
  }
  return variables;
}

// Whether they are equal once the variables of `b` have the names of those of `a`.
bool are_alike(const Kernel& a, Kernel b) {
  const Shape ours = variables_of(a), theirs = variables_of(b);
  if (kernel::extents_of(ours) != kernel::extents_of(theirs)) return false;
  ExprMap<Expr> names, back;
  for (size_t i = 0; i < ours.size(); ++i) {
    if (names.emplace(theirs[i], ours[i]).second != back.emplace(ours[i], theirs[i]).second) return false;
  }
  const auto rename = [&](Expr& e) { e = substitute(e, names); };
  std::ranges::for_each(b.axes, rename);
  std::ranges::for_each(b.row, rename);
  std::ranges::for_each(b.stores, rename, &kernel::Store::index);
  for (Node& node : b.nodes) {
    rename(node.index);
    std::ranges::for_each(node.axes, rename);
  }
  return a == b;
}

bool are_alike(const Step& a, const Step& b) {
  const Kernel *ours = code_of(a), *theirs = code_of(b);
  const bool are_kernels = std::holds_alternative<Kernel>(a.work) && std::holds_alternative<Kernel>(b.work);
  if (!are_kernels && a.work != b.work) return false;
  return ours != nullptr && theirs != nullptr ? are_alike(*ours, *theirs) : ours == theirs;
}

// Equal for steps that are alike, so it leaves out variables.
size_t hash_of(const Step& step) {
  size_t hash = step.work.index();
  const auto mix = [&](size_t value) { hash = hash * 1000003 + value; };
  for (const kernel::View& view : views_of(step)) {
    mix(view.offset.hash());
    for (const Expr& size : view.sizes) mix(size.hash());
  }
  if (const Kernel* kernel = code_of(step)) {
    for (const Expr& variable : variables_of(*kernel)) mix(variable.extent().hash());
    for (const kernel::Store& store : kernel->stores) mix(store.index.offset());
    for (const Node& node : kernel->nodes) {
      mix(static_cast<size_t>(node.fn) + node.index.offset());
      mix(std::hash<double>()(node.value.as_double()));
    }
  }
  return hash;
}

// Numbers the step's buffers in order of appearance, and gives their former numbers.
std::vector<BufferId> renumber(Step& step) {
  std::vector<BufferId> buffers;
  visit_buffers(step, [&](BufferId& buffer) {
    const auto place = std::ranges::find(buffers, buffer) - buffers.begin();
    if (place == std::ssize(buffers)) buffers.push_back(buffer);
    buffer = static_cast<BufferId>(place);
  });
  return buffers;
}

}  // namespace

Patterns find_patterns(std::span<const Step> steps) {
  Patterns patterns;
  std::unordered_map<size_t, std::vector<size_t>> by_hash;
  for (const Step& original : steps) {
    Step step = {original.work, original.epilogue};
    std::vector<BufferId> buffers = renumber(step);
    std::vector<size_t>& candidates = by_hash[hash_of(step)];
    auto found =
        std::ranges::find_if(candidates, [&](size_t i) { return are_alike(patterns.steps[i], step); });
    if (found == candidates.end()) {
      found = candidates.insert(found, patterns.steps.size());
      patterns.steps.push_back(std::move(step));
    }
    patterns.uses.push_back({*found, std::move(buffers)});
  }
  return patterns;
}

}  // namespace kilnrt::cpu
