#pragma once

#include <string_view>

#include "kilnrt/plan/backend.h"

#pragma GCC visibility push(default)
namespace kilnrt {

struct Device {
  // The emulated device runs the CUDA back end's kernels on host memory, for tests.
  enum class Kind : uint8_t { cpu, cuda, cuda_emulated };
  Kind kind = Kind::cpu;
  int index = 0;

  // "cpu", "cuda", "cuda:N" or "cuda-emulated". Throws Error for anything else.
  static Device parse(std::string_view name);
  // The first GPU if there is one, else the CPU.
  static Device best();

  bool is_cpu() const { return kind == Kind::cpu; }
  bool is_present() const;
  bool operator==(const Device&) const = default;
};

std::ostream& operator<<(std::ostream& out, const Device& device);

// Copies from any GPU. Throws InputError if none has the address.
void download(void* to, const void* address, size_t size);

std::shared_ptr<Backend> make_backend(const Device& device, const BackendOptions& options);

}  // namespace kilnrt
#pragma GCC visibility pop
