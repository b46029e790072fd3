#include "kilnrt/runtime/device.h"

#include <charconv>

#include "kilnrt/base/error.h"
#include "kilnrt/cpu/backend.h"
#include "kilnrt/cuda/backend.h"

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

Device Device::best() { return {cuda::device_count() > 0 ? Kind::cuda : Kind::cpu}; }

bool Device::is_present() const { return kind != Kind::cuda || index < cuda::device_count(); }

std::ostream& operator<<(std::ostream& out, const Device& device) {
  if (device.kind == Device::Kind::cuda) return out << "cuda:" << device.index;
  return out << (device.is_cpu() ? "cpu" : "cuda-emulated");
}

std::shared_ptr<Backend> make_backend(const Device& device, const BackendOptions& options) {
  if (device.is_cpu()) return cpu::make_backend(options);
  if (device.kind == Device::Kind::cuda) return cuda::make_backend(device.index, options);
  return cuda::make_emulated_backend(options);
}

}  // namespace kilnrt
