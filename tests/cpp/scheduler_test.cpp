// The generator's scheduler, on a device that is one step behind and whose model hashes its cache.
#include "kilnrt/generate/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace kilnrt::generation {
namespace {

constexpr int64_t vocabulary = 3;  // so that prefixes often recur

int64_t token_after(const Tokens& tokens) {
  uint64_t hash = 0;
  for (const int64_t token : tokens) hash = (hash ^ hash >> 29) * 0x9e3779b97f4a7c15 + token + 1;
  return static_cast<int64_t>((hash >> 8) % vocabulary);
}

Tokens expected(const Request& request, int64_t max_length, const Tokens& stops) {
  Tokens tokens = request.prompt;
  for (int64_t i = 0; i < request.max_new_tokens && std::ssize(tokens) < max_length; ++i) {
    tokens.push_back(token_after(tokens));
    if (std::ranges::count(stops, tokens.back()) > 0) break;
  }
  return tokens;
}

struct Device {
  void run(const Step& step, int64_t page_size) {
    const auto at = [&](const Row& row, int64_t position) -> int64_t& {
      return cache[row.pages.at(position / page_size) * page_size + position % page_size];
    };
    for (const Row& row : step) {
      int64_t position = row.position;
      for (const int64_t token : row.tokens) at(row, position++) = token < 0 ? chosen.at(-1 - token) : token;
    }
    chosen.clear();
    for (const Row& row : step) {
      Tokens seen;
      for (int64_t position = 0; position < row.length(); ++position) seen.push_back(at(row, position));
      chosen.push_back(token_after(seen));
    }
  }

  std::map<int64_t, int64_t> cache;
  Tokens chosen;
};

TEST(Scheduler, EveryRequestGetsItsOwnTokensAndGivesBackItsPages) {
  int64_t reused = 0;
  for (int seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&](int64_t count) { return static_cast<int64_t>(random() % count); };
    Settings settings{.page_size = 1 + below(4), .max_length = 24, .max_batch = 1 + below(6)};
    settings.pages = settings.pages_for(24) + below(24);
    settings.chunk_size = settings.max_batch + below(8);
    settings.vocabulary = vocabulary;
    Scheduler scheduler(settings);
    Device device;
    std::vector<std::pair<std::shared_ptr<Sequence>, Tokens>> kept;
    Step in_flight;
    for (int turn = 0; turn < 150 || scheduler.status().running + scheduler.status().waiting > 0; ++turn) {
      ASSERT_LT(turn, 5000);
      if (turn < 150 && below(3) == 0) {
        Request request{.max_new_tokens = below(12)};
        // Some go on from an earlier request, as a chat does.
        if (!kept.empty() && below(2) == 0) request.prompt = kept[below(std::ssize(kept))].second;
        request.prompt.resize(1 + below(23), below(vocabulary));
        const Tokens stops(below(2), 0);
        request.stop_tokens = stops;
        kept.emplace_back(scheduler.add(request), expected(request, settings.max_length, stops));
      }
      const Step step = scheduler.plan();
      if (!kept.empty() && below(15) == 0) {
        const auto abandoned = kept.end() - 1 - below(std::min<int64_t>(std::ssize(kept), 4));
        scheduler.finish(*abandoned->first);
        kept.erase(abandoned);
      }
      if (below(20) == 0) continue;  // an interruption
      ASSERT_LE(std::ssize(step), settings.max_batch);
      ASSERT_GE(scheduler.status().free_pages, 0);
      const Tokens chosen = device.chosen;
      if (!step.empty()) {
        device.run(step, settings.page_size);
        scheduler.commit(step);
      }
      scheduler.deliver(in_flight, chosen);
      in_flight = step;
    }
    for (const auto& [sequence, tokens] : kept) EXPECT_EQ(sequence->tokens, tokens);
    EXPECT_EQ(scheduler.status().free_pages, settings.pages);
    reused += scheduler.status().reused_tokens;
  }
  EXPECT_GT(reused, 1000);
}

}  // namespace
}  // namespace kilnrt::generation
