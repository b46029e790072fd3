#include "kilnrt/generate/settings.h"

#include <algorithm>
#include <cmath>

#include "kilnrt/base/error.h"

namespace kilnrt::generation {
namespace {

// Another contract between the engine and the scheduler gets another name.
constexpr std::string_view settings_method = "generator_settings_1";

void check_tokens(const Tokens& tokens, int64_t vocabulary, const char* what) {
  for (const int64_t token : tokens) {
    require<InputError>(token >= 0 && token < vocabulary, what, " has the token ", token,
                        ", but the model's are from 0 to ", vocabulary - 1);
  }
}

}  // namespace

bool is_generator(const Engine& engine) {
  return std::ranges::count(engine.method_names(), settings_method) > 0;
}

Settings Settings::of(const Engine& engine) {
  require<InputError>(is_generator(engine),
                      "the engine is not a generator: build one with kilnrt.compile_generator");
  std::vector<Tokens> lists;
  for (const HostTensor& list : engine.method(settings_method).run({})) {
    require<FormatError>(list.dtype == DType::i64, "the generator's settings are not integers");
    lists.emplace_back(list.elements<int64_t>().begin(), list.elements<int64_t>().end());
  }
  constexpr std::array numbers = {&Settings::page_size,         &Settings::pages,
                                  &Settings::max_length,        &Settings::max_batch,
                                  &Settings::chunk_size,        &Settings::vocabulary,
                                  &Settings::small_top_k,       &Settings::max_source_length,
                                  &Settings::source_vocabulary, &Settings::chosen_start_tokens};
  const auto is_modest = [](int64_t number) { return number >= 0 && number <= INT32_MAX; };
  require<FormatError>(
      lists.size() == 4 && lists[0].size() == numbers.size() && std::ranges::all_of(lists[0], is_modest),
      "the generator's settings are malformed");
  Settings s{.start_tokens = lists[1], .stop_tokens = lists[2], .feature_shape = lists[3]};
  for (size_t i = 0; i < numbers.size(); ++i) s.*numbers[i] = lists[0][i];
  require<FormatError>(s.page_size > 0 && s.max_batch > 0 && s.chunk_size >= s.max_batch &&
                           s.pages >= s.pages_for(s.max_length) + s.pages_for(s.max_source_length) &&
                           s.has_encoder() != s.start_tokens.empty(),
                       "the generator's settings contradict each other");
  return s;
}

void Settings::check(const Request& request) const {
  if (feature_shape.empty()) {
    const int64_t most = has_encoder() ? max_source_length : max_length - 1;
    require<InputError>(!request.features, "the model takes token ids, not features");
    require<InputError>(!request.prompt.empty(), "the prompt is empty");
    require<InputError>(std::ssize(request.prompt) <= most, "the prompt has ", request.prompt.size(),
                        " tokens, but max_length=", max_length, " leaves room for at most ", most);
    check_tokens(request.prompt, has_encoder() ? source_vocabulary : vocabulary, "the prompt");
  } else {
    const auto& given = request.features;
    require<InputError>(
        given && given->dtype == DType::f32 && given->shape == feature_shape && request.prompt.empty(),
        "the model takes features of float32[", join(feature_shape), "], got ",
        given ? str(given->dtype, "[", join(given->shape), "]") : "token ids");
  }
  if (request.stop_tokens) check_tokens(*request.stop_tokens, vocabulary, "stop_tokens");
  require<InputError>(request.max_new_tokens >= 0, "max_new_tokens must be 0 or more, got ",
                      request.max_new_tokens);
  require<InputError>(request.temperature >= 0 && std::isfinite(static_cast<float>(request.temperature)),
                      "temperature must be 0 or more, and finite, got ", request.temperature);
  require<InputError>(request.top_k >= 0, "top_k must be 0 or more, got ", request.top_k);
  require<InputError>(request.top_p >= 0 && request.top_p <= 1, "top_p must be from 0 to 1, got ",
                      request.top_p);
}

}  // namespace kilnrt::generation
