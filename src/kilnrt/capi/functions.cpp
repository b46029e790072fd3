// The functions that programs register for custom operators.
#include <deque>

#include "kilnrt/capi/common.h"
#include "kilnrt/plan/calls.h"

namespace kilnrt::capi {
namespace {

using Kind = op::Call::Argument::Kind;

static_assert(static_cast<int>(Kind::tensor) == KILNRT_ARGUMENT_TENSOR &&
              static_cast<int>(Kind::real) == KILNRT_ARGUMENT_REAL &&
              static_cast<int>(Kind::list) == KILNRT_ARGUMENT_LIST);

// An invocation as C has it.
class Marshalled {
 public:
  explicit Marshalled(const Invocation& from) : from_(from) {
    const op::Call& call = from.step.attributes;
    // The lists that still lack items, innermost last, each with the number that it is to have.
    std::vector<std::pair<std::vector<kilnrt_argument>*, size_t>> open = {{&arguments_, SIZE_MAX}};
    for (const op::Call::Argument& argument : call.arguments) {
      while (open.back().first->size() == open.back().second) open.pop_back();
      kilnrt_argument& given =
          open.back().first->emplace_back(kilnrt_argument{static_cast<int32_t>(argument.kind),
                                                          {},
                                                          argument.integer.value(),
                                                          argument.real,
                                                          argument.text.c_str()});
      if (argument.kind == Kind::tensor) given.tensor = tensor_of(from.step.tensor(argument.tensor));
      if (argument.kind != Kind::list) continue;
      lists_.emplace_back().reserve(given.integer);
      given.items = lists_.back().data();
      open.emplace_back(&lists_.back(), given.integer);
    }
    for (size_t i = 0; i < call.outputs.size(); ++i) outputs_.push_back(tensor_of(from.step.results[i]));
  }

  kilnrt_invocation invocation() const {
    return {arguments_.data(), arguments_.size(), outputs_.data(), outputs_.size(), from_.stream, from_.gpu};
  }

 private:
  kilnrt_tensor tensor_of(const kernel::View& view) {
    const std::vector<int64_t>& shape = shapes_.emplace_back(evaluate(view.sizes, {}));
    return {from_.address_of(view), shape.data(), static_cast<int32_t>(shape.size()),
            static_cast<int16_t>(view.dtype),
            static_cast<int16_t>(from_.gpu < 0 ? KILNRT_ON_HOST : KILNRT_ON_DEVICE)};
  }

  const Invocation& from_;
  std::vector<kilnrt_argument> arguments_;
  std::vector<kilnrt_tensor> outputs_;
  std::deque<std::vector<kilnrt_argument>> lists_;
  std::deque<std::vector<int64_t>> shapes_;
};

bool is_gpu(const char* device) {
  const std::string_view kind = given(device, "device");
  require<InputError>(kind == "cpu" || kind == "cuda", "a function is for \"cpu\" or \"cuda\", not for \"",
                      kind, '"');
  return kind == "cuda";
}

// As PyTorch's OpOverload.name() spells it.
std::string operator_named(const char* name) {
  constexpr std::string_view implied = ".default";
  std::string_view text = given(name, "name");
  require<InputError>(text.find("::") != std::string_view::npos,
                      "an operator has a name such as \"mylib::scale\", not \"", text, '"');
  if (text.ends_with(implied)) text.remove_suffix(implied.size());
  return std::string(text);
}

}  // namespace
}  // namespace kilnrt::capi

using namespace kilnrt;
using namespace kilnrt::capi;

kilnrt_status kilnrt_register_function(const char* name, const char* device, kilnrt_function function,
                                       void* user) {
  return guarded([&] {
    const Function run = [function, user](const Invocation& from) {
      const Marshalled marshalled(from);
      const kilnrt_invocation invocation = marshalled.invocation();
      if (const char* cause = function(user, &invocation))
        fail("the function for ", from.step.attributes.name, " failed: ", cause);
    };
    register_function(operator_named(name), is_gpu(device), function != nullptr ? run : Function());
  });
}

int kilnrt_has_function(const char* name, const char* device) {
  bool has = false;
  guarded([&] { has = has_function(operator_named(name), is_gpu(device)); });
  return has ? 1 : 0;
}
