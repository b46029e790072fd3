#include "kilnrt/runtime/device.h"

#include <charconv>

#include "kilnrt/base/error.h"

namespace kilnrt {

Device Device::parse(std::string_view name) {
  if (name == "cpu") return {Kind::cpu};
  if (name == "cuda") return {Kind::cuda};
  if (name == "cuda-emulated") return {Kind::cuda_emulated};
  constexpr std::string_view prefix = "cuda:";
  if (name.starts_with(prefix)) {
    int index = 0;
    const char* end = name.data() + name.size();
    const auto [stop, error] = std::from_chars(name.data() + prefix.size(), end, index);
    if (error == std::errc() && stop == end && index >= 0) return {Kind::cuda, index};
  }
  fail("unknown device '", name, "': use cpu, cuda or cuda:N");
}

std::ostream& operator<<(std::ostream& out, const Device& device) {
  if (device.kind == Device::Kind::cuda) return out << "cuda:" << device.index;
  return out << (device.is_cpu() ? "cpu" : "cuda-emulated");
}

}  // namespace kilnrt
