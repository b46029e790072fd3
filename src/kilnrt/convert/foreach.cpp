#include "kilnrt/convert/foreach.h"

#include "kilnrt/convert/layout.h"
#include "kilnrt/convert/registry.h"

namespace kilnrt {
namespace {

using aten::Argument;
using Renames = std::map<std::string, std::string>;

struct Spelling {
  std::string name;   // of the ordinary operator, if it differs
  Renames arguments;  // those that it names otherwise
};

Spelling spelling_of(const std::string& name) {
  const auto operand = [](const char* to) { return Renames{{"scalar", to}, {"scalars", to}, {"other", to}}; };
  static const std::map<std::string, Spelling> special = {
      {"clamp_min", {"clamp_min", operand("min")}},
      {"maximum", {"clamp_min", operand("min")}},
      {"clamp_max", {"clamp_max", operand("max")}},
      {"minimum", {"clamp_max", operand("max")}},
      {"addcmul", {"addcmul", {{"scalars", "value"}}}},
      {"addcdiv", {"addcdiv", {{"scalars", "value"}}}},
      {"lerp", {"lerp", {{"tensors1", "end"}, {"weights", "weight"}}}},
      {"norm", {"linalg_vector_norm"}},
  };
  const auto found = special.find(name);
  return found != special.end() ? found->second : Spelling{name, operand("other")};
}

}  // namespace

std::optional<std::vector<aten::Node>> calls_of_foreach(const aten::Node& node) {
  constexpr std::string_view prefix = "aten._foreach_";
  if (!node.target.starts_with(prefix) || node.target.ends_with("out")) return {};
  const std::string name(plain_name(node).substr(std::string_view("_foreach_").size()));
  const bool in_place = node.target.at(prefix.size() + name.size()) == '_';
  const Spelling spelling = spelling_of(name);
  const std::string target = str("aten.", spelling.name, in_place ? "_" : "", ".default");
  // An in-place one has no results: each call gives its first argument.
  if (node.arguments.empty() || (!in_place && node.results.size() != 1) || !find_converter(target).row)
    return {};
  const std::vector<Argument>& results = (in_place ? node.arguments[0].second : node.results[0]).items;

  std::vector<aten::Node> calls;
  for (const Argument& result : results) {
    aten::Node call{node.name, target, node.source, {}, {result}, node.stays_float32};
    for (const auto& [given, argument] : node.arguments) {
      const bool is_list = argument.kind == Argument::Kind::list && !argument.is_complex;
      if (is_list ? argument.items.size() != results.size() : given == "scalars") return {};
      const auto renamed = spelling.arguments.find(given);
      call.arguments.emplace_back(renamed == spelling.arguments.end() ? given : renamed->second,
                                  is_list ? argument.items[calls.size()] : argument);
    }
    calls.push_back(std::move(call));
  }
  return calls;
}

}  // namespace kilnrt
