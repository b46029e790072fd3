// `kilnrt generate`: token ids in, and a line of new ids for each prompt out.
#include <charconv>
#include <iostream>

#include "kilnrt/base/error.h"
#include "kilnrt/cli/npy.h"
#include "kilnrt/cli/setup.h"
#include "kilnrt/generate/generator.h"

namespace kilnrt::cli {
namespace {

Request request_for(const std::string& prompt, const Arguments& arguments) {
  Request request{.max_new_tokens = arguments.max_new_tokens,
                  .temperature = arguments.temperature,
                  .top_k = arguments.top_k,
                  .top_p = arguments.top_p,
                  .seed = arguments.seed};
  if (const auto& stops = arguments.stop_tokens)
    request.stop_tokens = *stops == "none" ? Tokens() : parse_tokens(*stops);
  if (!prompt.ends_with(".npy")) {
    request.prompt = parse_tokens(prompt);
  } else if (const HostTensor array = read_npy(prompt);
             array.dtype == DType::i64 && array.shape.size() == 1) {
    request.prompt.assign(array.elements<int64_t>().begin(), array.elements<int64_t>().end());
  } else {
    request.features = array;
  }
  return request;
}

}  // namespace

Tokens parse_tokens(const std::string& text) {
  Tokens tokens;
  for (size_t at = 0; (at = text.find_first_not_of(", ", at)) != std::string::npos;) {
    const size_t end = std::min(text.find_first_of(", ", at), text.size());
    const auto [stop, error] = std::from_chars(text.data() + at, text.data() + end, tokens.emplace_back());
    require<InputError>(error == std::errc() && stop == text.data() + end,
                        "expected token ids such as 1,2,3, got '", text, "'");
    at = end;
  }
  return tokens;
}

void generate(const Arguments& arguments) {
  std::vector<Request> requests;
  for (const std::string& prompt : arguments.prompts) requests.push_back(request_for(prompt, arguments));
  Generator generator(*open_engine(arguments));
  std::vector<Generation> generations;
  for (Request& request : requests) generations.push_back(generator.start(std::move(request)));

  std::vector<std::string> lists;
  for (Generation& generation : generations) {
    Tokens tokens;
    while (const std::optional<int64_t> token = generation.next()) {
      if (!arguments.json) std::cout << (tokens.empty() ? "" : ",") << *token << std::flush;
      tokens.push_back(*token);
    }
    if (!arguments.json) std::cout << '\n';
    lists.push_back(str("[", join(tokens), "]"));
  }
  if (arguments.json) std::cout << R"({"tokens": [)" << join(lists) << "]}\n";
}

}  // namespace kilnrt::cli
