#include "kilnrt/cuda/tactic.h"

#include <algorithm>

#include "kilnrt/base/error.h"

namespace kilnrt::cuda {
namespace {

SizedLaunch with_sizes(const Launch& launch, int64_t blocks, const SymbolValues& sizes) {
  if (blocks > INT32_MAX)
    fail<UnsupportedError>("a tensor is too large for one kernel: it needs ", blocks, " blocks");
  SizedLaunch sized{&launch, blocks, {}, evaluate(launch.numbers, sizes)};
  for (const TensorMap& map : launch.maps) {
    sized.maps.push_back({evaluate(map.offset, sizes), evaluate(map.sizes, sizes),
                          evaluate(map.strides, sizes), evaluate(map.lower, sizes),
                          evaluate(map.upper, sizes)});
  }
  return sized;
}

}  // namespace

Gpu as_limited(Gpu gpu) {
  const char* text = std::getenv("KILNRT_CUDA_ARCHITECTURE");
  if (text == nullptr || *text == '\0') return gpu;
  const std::map<std::string, int> shared_kilobytes = {{"80", 163}, {"86", 99}, {"89", 99}};
  require(shared_kilobytes.contains(text), "KILNRT_CUDA_ARCHITECTURE must be 80, 86 or 89, not '", text, "'");
  if (std::stoi(text) >= gpu.architecture) return gpu;
  return {std::stoi(text), gpu.sms, std::min(gpu.shared_bytes, 1024 * shared_kilobytes.at(text)), true};
}

bool all_hold(const Shape& conditions, const SymbolValues& sizes) {
  return std::ranges::all_of(conditions,
                             [&](const Expr& condition) { return evaluate(condition, sizes) != 0; });
}

bool Tactic::has_conditions() const {
  const auto is_open = [](const Expr& condition) { return condition != 1; };
  return std::ranges::any_of(conditions, is_open) || std::ranges::any_of(actions, [&](const Action& action) {
           const auto* launch = std::get_if<Launch>(&action);
           return launch && std::ranges::any_of(launch->conditions, is_open);
         });
}

bool Tactic::uses_library() const {
  return std::ranges::any_of(actions,
                             [](const Action& action) { return !std::holds_alternative<Launch>(action); });
}

void Tactic::collect_launches(std::vector<Launch*>& launches) {
  for (Action& action : actions) {
    if (auto* launch = std::get_if<Launch>(&action)) launches.push_back(launch);
  }
}

std::optional<SizedTactic> with_sizes(const Tactic& tactic, const SymbolValues& sizes) {
  if (!all_hold(tactic.conditions, sizes)) return std::nullopt;
  SizedTactic sized{&tactic, {}, static_cast<size_t>(evaluate(tactic.workspace_bytes, sizes))};
  for (const Action& action : tactic.actions) {
    if (const auto* launch = std::get_if<Launch>(&action)) {
      const int64_t blocks = evaluate(launch->blocks, sizes);
      if (blocks <= 0) continue;
      if (!all_hold(launch->conditions, sizes)) return std::nullopt;
      sized.actions.emplace_back(with_sizes(*launch, blocks, sizes));
    } else if (auto call = std::get<LibraryAction>(action)(sizes)) {
      sized.workspace_bytes = std::max(sized.workspace_bytes, call->workspace_bytes);
      sized.actions.emplace_back(std::move(*call));
    } else {
      return std::nullopt;
    }
  }
  return sized;
}

std::optional<Tactic> make_tactic(const Candidate& candidate, std::string& refusal) {
  try {
    return candidate.make();
  } catch (const Error& error) {
    if (!candidate.library) throw;
    refusal = error.what();
    return std::nullopt;
  }
}

}  // namespace kilnrt::cuda
