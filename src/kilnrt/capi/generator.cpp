#include "kilnrt/generate/generator.h"

#include <cstring>

#include "kilnrt/capi/common.h"

using namespace kilnrt;
using namespace kilnrt::capi;

struct kilnrt_generator {
  Generator generator;
};

struct kilnrt_generation {
  Generation generation;
};

namespace {

Tokens tokens_of(const int64_t* tokens, size_t count, const char* name) {
  const auto all = given(tokens, count, name);
  return {all.begin(), all.end()};
}

Request request_of(const kilnrt_request& caller) {
  require<InputError>(caller.size >= sizeof caller.size, "kilnrt_request.size must be set to its sizeof");
  kilnrt_request r = {};
  std::memcpy(&r, &caller, std::min(caller.size, sizeof r));
  Request request{.prompt = tokens_of(r.prompt, r.prompt_length, "prompt"),
                  .max_new_tokens = r.max_new_tokens,
                  .temperature = r.temperature,
                  .top_k = r.top_k,
                  .top_p = r.top_p == 0 ? 1 : r.top_p};
  if (r.seed != nullptr) request.seed = *r.seed;
  if (r.stop_tokens != nullptr)
    request.stop_tokens = tokens_of(r.stop_tokens, r.stop_token_count, "stop_tokens");
  if (r.features != nullptr) {
    const TensorView view = view_of(*r.features);
    require<InputError>(view.place.on_host && (view.place.data != nullptr || view.bytes() == 0),
                        "the features must be in the host's memory");
    request.features =
        HostTensor::copy_of(view.dtype, {view.shape.begin(), view.shape.end()}, view.place.data);
  }
  return request;
}

}  // namespace

kilnrt_status kilnrt_generator_create(const kilnrt_engine* engine, kilnrt_generator** generator) {
  return guarded([&] {
    *given(generator, "generator") = nullptr;
    *generator = new kilnrt_generator{Generator(engine_of(engine))};
  });
}

void kilnrt_generator_free(kilnrt_generator* generator) { delete generator; }

kilnrt_status kilnrt_generate(kilnrt_generator* generator, const kilnrt_request* request,
                              kilnrt_generation** generation) {
  return guarded([&] {
    *given(generation, "generation") = nullptr;
    Generator& owner = given(generator, "generator")->generator;
    *generation = new kilnrt_generation{owner.start(request_of(*given(request, "request")))};
  });
}

kilnrt_status kilnrt_next_token(kilnrt_generation* generation, int64_t* token) {
  return guarded([&] {
    *given(token, "token") = -1;
    *token = given(generation, "generation")->generation.next().value_or(-1);
  });
}

void kilnrt_generation_free(kilnrt_generation* generation) { delete generation; }

kilnrt_status kilnrt_generator_status(const kilnrt_generator* generator, const char** text) {
  return guarded([&] {
    thread_local std::string kept;
    const GeneratorStatus s = given(generator, "generator")->generator.status();
    const std::pair<const char*, int64_t> fields[] = {{"max_length", s.max_length},
                                                      {"max_batch", s.max_batch},
                                                      {"vocabulary", s.vocabulary},
                                                      {"page_size", s.page_size},
                                                      {"pages", s.pages},
                                                      {"free_pages", s.free_pages},
                                                      {"running", s.running},
                                                      {"waiting", s.waiting},
                                                      {"steps", s.steps},
                                                      {"computed_tokens", s.computed_tokens},
                                                      {"reused_tokens", s.reused_tokens}};
    std::vector<std::string> members;
    for (const auto& [name, value] : fields)
      members.push_back('"' + std::string(name) + "\": " + std::to_string(value));
    kept = str("{", join(members), "}");
    *given(text, "text") = kept.c_str();
  });
}
