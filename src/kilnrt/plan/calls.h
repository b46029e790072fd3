// The functions that Call steps run. The program around KilnRT registers them, for the whole process.
#pragma once  // internal

#include <span>

#include "kilnrt/kernel/step.h"

namespace kilnrt {

struct Invocation {
  const kernel::Call& step;  // its sizes are constants
  void* const* addresses;    // by the numbers that it has for its buffers
  void* stream = nullptr;
  int gpu = -1;  // on the host, none

  void* address_of(const kernel::View& view) const {
    return static_cast<char*>(addresses[view.buffer]) + view.offset.value() * size_of(view.dtype);
  }
};

using Function = std::function<void(const Invocation&)>;

// An empty function takes one away.
void register_function(const std::string& name, bool on_gpu, Function function);
bool has_function(const std::string& name, bool on_gpu);

// Runs the function that is registered now.
void invoke(const Invocation& invocation);
// Throws UnsupportedError, naming each function that the steps call and that is not registered.
void require_functions(std::span<const kernel::Step> steps, bool on_gpu);
// For a back end that cannot launch a compiled kernel.
[[noreturn]] void refuse_without_gpu(const op::Call& call);

}  // namespace kilnrt
