#include "kilnrt/plan/calls.h"

#include <array>
#include <map>
#include <set>

#include "kilnrt/base/error.h"
#include "kilnrt/base/locks.h"

namespace kilnrt {
namespace {

struct Registry {
  BriefMutex mutex;
  std::array<std::map<std::string, std::shared_ptr<const Function>>, 2> functions;  // the host's, a GPU's
};

// Another library may register as it loads, and an engine may run as the process exits.
Registry& registry() {
  static auto& instance = *new Registry;
  return instance;
}

std::shared_ptr<const Function> find(const std::string& name, bool on_gpu) {
  const std::scoped_lock lock(registry().mutex);
  const auto& functions = registry().functions[on_gpu ? 1 : 0];
  const auto found = functions.find(name);
  return found == functions.end() ? nullptr : found->second;
}

[[noreturn]] void refuse_missing(const std::string& names, bool on_gpu) {
  fail<UnsupportedError>("the engine calls ", names, ", for which no function is registered on \"",
                         on_gpu ? "cuda" : "cpu",
                         "\": see kilnrt.register_function, or kilnrt_register_function in C");
}

}  // namespace

void register_function(const std::string& name, bool on_gpu, Function function) {
  auto shared = function ? std::make_shared<const Function>(std::move(function)) : nullptr;
  const std::scoped_lock lock(registry().mutex);
  registry().functions[on_gpu ? 1 : 0][name].swap(shared);
}

bool has_function(const std::string& name, bool on_gpu) { return find(name, on_gpu) != nullptr; }

void invoke(const Invocation& invocation) {
  const std::string& name = invocation.step.attributes.name;
  const std::shared_ptr<const Function> function = find(name, invocation.gpu >= 0);
  if (!function) refuse_missing(name, invocation.gpu >= 0);
  (*function)(invocation);
}

void require_functions(std::span<const kernel::Step> steps, bool on_gpu) {
  std::set<std::string> missing;
  for (const kernel::Step& step : steps) {
    const auto* call = std::get_if<kernel::Call>(&step.work);
    if (call != nullptr && !call->attributes.kernel && !has_function(call->attributes.name, on_gpu))
      missing.insert(call->attributes.name);
  }
  if (!missing.empty()) refuse_missing(join(missing), on_gpu);
}

void refuse_without_gpu(const op::Call& call) {
  fail<UnsupportedError>("the engine holds the compiled kernel ", call.name, ", which runs only on a GPU");
}

}  // namespace kilnrt
