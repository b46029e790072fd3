#include "kilnrt/cuda/tuning/tuner.h"

#include <algorithm>

#include "kilnrt/base/hooks.h"
#include "kilnrt/cuda/tuning/contest.h"
#include "kilnrt/cuda/tuning/selection.h"

namespace kilnrt::cuda {
namespace {

// A job on its way.
struct Task {
  const Tuner::Job& job;
  // Siblings share picks, unless one differs in something that a tactic minds, such as alignment.
  std::string shared_key, own_key;
  std::optional<Picks> picks = {};
  std::optional<Contest> contest = {};
  bool distrusts_cache = false, is_done = false;
};

// How many generated kernels a problem may try over its range. A segment's time to compile is to grow with
// its steps, as the gain does, and not with its problems. Loops compile ten times as fast as the others.
size_t kernel_budget(const Tuner::Job& job, const std::vector<Tuner::Job>& jobs,
                     const BackendOptions& options) {
  const auto is_costly = [](const Tuner::Job& each) {
    return !each.problem->is_static() && result_of(each.problem->step) != nullptr;
  };
  if (job.only || job.problem->is_static()) return SIZE_MAX;
  if (!is_costly(job)) return 16;
  const auto rivals = std::ranges::count_if(
      jobs, [&](const Tuner::Job& each) { return is_costly(each) && each.sibling == 0; });
  size_t steps = 0;
  for (const Tuner::Job& each : jobs) steps += each.problem->constants.size();
  return std::clamp<size_t>((56 + steps / 4) / std::max<ptrdiff_t>(rivals, 1), 5, 20) *
         (options.thorough_tuning ? 4 : 1);
}

// Makes the picks' tactics again, and drops those that are not to be had. False if there were any.
bool remake(Picks& picks, const Problem& problem, const Tuner& tuner) {
  const size_t count = picks.tactics.size();
  for (size_t i = count; i-- > 0;) {
    Picks::Pick& pick = picks.tactics[i];
    const SymbolValues sizes = problem.sizes_from(pick.made_for);
    const Setting setting{problem.buffers, sizes, tuner.gpu, tuner.options, false, pick.is_general};
    const Candidates candidates = candidates_for(problem.step, setting);
    const auto candidate = std::ranges::find(candidates, pick.name, &Candidate::name);
    std::string refusal;
    if (auto tactic = candidate == candidates.end() ? std::nullopt : make_tactic(*candidate, refusal)) {
      pick.tactic = std::make_shared<Tactic>(std::move(*tactic));
    } else {
      picks.drop(i);
    }
  }
  return picks.tactics.size() == count;
}

// An engine file's picks stand whatever libraries there are, so that it loads without tuning.
std::optional<Picks> recall(const std::string& key, const Problem& problem, Tuner& tuner) {
  std::optional<std::string> text = tuner.cache.find_kept(key);
  const bool is_from_disk = !text;
  if (is_from_disk) text = Cache::read(key);
  std::optional<Picks> picks = text ? picks_from(*text, problem) : std::nullopt;
  const auto is_outdated = [](const auto& entry) { return version_of(entry.first) != entry.second; };
  if (!picks || (is_from_disk && std::ranges::any_of(picks->versions, is_outdated))) return std::nullopt;
  const auto is_empty = [](const Picks::Ranking& ranking) { return ranking.times.empty(); };
  if (!remake(*picks, problem, tuner) && (is_from_disk || std::ranges::any_of(picks->rankings, is_empty)))
    return std::nullopt;
  tuner.cache.keep(key, *text);
  return picks;
}

// What a library does with NaN is never taken on trust. Where sizes vary it must also load its kernels
// now, rather than in a call.
bool confirm(const Picks& picks, const Problem& problem, Bench& bench) {
  for (const Picks::Ranking& ranking : picks.rankings) {
    const Sample sample{problem.sizes_from(ranking.sizes), ranking.standing};
    for (const auto& [time, index] : ranking.times) {
      const Tactic& tactic = *picks.tactics[index].tactic;
      if (!tactic.must_keep_nan && (problem.is_static() || !tactic.uses_library())) continue;
      if (!can_run(problem, sample) || !bench.set_up(problem, sample.sizes)) {
        if (tactic.must_keep_nan) return false;
        continue;
      }
      std::string refusal;
      const auto sized = with_sizes(tactic, sample.sizes);
      if (!sized || !bench.accepts(*sized, refusal)) return false;
    }
  }
  return true;
}

bool has_a_choice(const Problem& problem, const Tuner& tuner) {
  const SymbolValues none;
  return !problem.is_static() ||
         candidates_for(problem.step, {problem.buffers, none, tuner.gpu, tuner.options}).size() > 1;
}

}  // namespace

std::vector<Tactic> folding_tactics(const Plan& plan, Tuner& tuner) {
  const std::unique_ptr<Bench> bench = tuner.open_bench(tuner.cache);
  const SymbolValues none;
  std::vector<Tactic> tactics;
  for (const kernel::Step& step : plan.folding)
    tactics.push_back(first_tactic(step, {plan.buffers, none, tuner.gpu, tuner.options}));
  std::vector<Launch*> launches;
  for (Tactic& tactic : tactics) tactic.collect_launches(launches);
  bench->load(launches);
  for (const Launch* launch : launches) bench->keep(*launch);
  return tactics;
}

std::string bucket_text(const Problem& problem, const Sizes& sizes) {
  return join(bucket_of(position_of(problem, problem.sizes_from(sizes)), 3));
}

std::string Tuner::key_of(const Problem& problem, const std::string& topic) const {
  return hash_of(str("picks 2 ", gpu_name, options.thorough_tuning, options.tf32_matmul,
                     options.tf32_convolution, problem.text, topic));
}

std::vector<Picks> Tuner::tune(const std::vector<Job>& jobs, const std::vector<Guard>& guards) {
  const std::unique_ptr<Bench> bench = open_bench(cache);
  std::deque<Task> tasks;
  for (const Job& job : jobs) {
    const std::string topic = job.only ? bucket_text(*job.problem, *job.only) : "";
    Task& task = tasks.emplace_back(job, key_of(*job.problem, topic),
                                    key_of(*job.problem, str(topic, " sibling ", job.sibling)));
    if (std::optional<Tactic> fixed = fixed_tactic ? fixed_tactic(job.problem->step) : std::nullopt) {
      task.picks = Picks{{{.tactic = std::make_shared<Tactic>(std::move(*fixed))}}};
      task.is_done = true;
    }
  }
  // Each round compiles all that it needs at once. In the first, siblings leave the timing to one of them.
  for (bool is_first = true; !std::ranges::all_of(tasks, &Task::is_done); is_first = false) {
    std::set<std::string> contested;
    std::vector<Launch*> launches;
    for (Task& task : tasks) {
      if (task.is_done) continue;
      check_interrupt();
      const Problem& problem = *task.job.problem;
      const bool uses_cache = preferred_text() == nullptr && has_a_choice(problem, *this);
      if (!uses_cache) task.shared_key = task.own_key = "";
      for (const std::string& key : {task.own_key, task.shared_key}) {
        if (uses_cache && !task.distrusts_cache && !task.picks) task.picks = recall(key, problem, *this);
      }
      if (task.picks) {
        for (Picks::Pick& pick : task.picks->tactics) pick.tactic->collect_launches(launches);
      } else if (!uses_cache || !is_first || contested.insert(task.shared_key).second) {
        const auto samples = task.job.only ? std::vector{Sample{problem.sizes_from(*task.job.only)}}
                                           : samples_of(problem, guards);
        task.contest.emplace(problem, samples, gpu, options, kernel_budget(task.job, jobs, options),
                             !task.job.only);
        task.contest->collect_launches(launches);
      }
    }
    bench->load(launches);
    for (Task& task : tasks) {
      if (task.is_done) continue;
      if (task.contest) {
        task.picks = task.contest->decide(*bench);
        const std::string& key = cache.find_kept(task.shared_key) ? task.own_key : task.shared_key;
        if (!key.empty()) cache.keep(key, to_text(*task.picks));
        if (!key.empty() && task.contest->is_conclusive()) Cache::save(key, to_text(*task.picks));
        task.contest.reset();
      } else if (task.picks && !confirm(*task.picks, *task.job.problem, *bench)) {
        task.picks.reset();
        task.distrusts_cache = true;
      }
      task.is_done = task.picks.has_value();
    }
  }

  std::vector<Picks> all;
  std::vector<Launch*> launches;
  for (Task& task : tasks) {
    for (Picks::Pick& pick : all.emplace_back(std::move(*task.picks)).tactics)
      pick.tactic->collect_launches(launches);
  }
  for (const Launch* launch : launches) bench->keep(*launch);
  return all;
}

}  // namespace kilnrt::cuda
