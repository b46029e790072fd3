// What the program around KilnRT may ask to be told or asked. Each hook serves the whole process.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "kilnrt/base/error.h"

#pragma GCC visibility push(default)
namespace kilnrt {

// The interrupt hook asked for a call or a build to stop. The engine stays usable.
struct Interrupted : Error {
  using Error::Error;
};

// An empty function takes a hook away. A hook runs on the thread that called KilnRT, and must not call it.

// Is asked about ten times a second during long work. If it gives true, the work throws Interrupted.
void set_interrupt_hook(std::function<bool()> should_stop);
// Is called when a GPU has too little memory, so that a cache can give some back before one more try.
void set_memory_hook(std::function<void()> release);
// Is asked next, for memory on that GPU which no queued work uses. It gives null if it has none. The
// memory is let go, on any thread, once KilnRT's work on it is done.
void set_lender_hook(std::function<std::shared_ptr<void>(int device, size_t size)> lend);
// Gets each warning in place of the standard error stream.
void set_warning_hook(std::function<void(const std::string&)> show);

// For long work to call often, on the thread that started it. Most calls only read a coarse clock.
void check_interrupt();
void ask_for_memory();
std::shared_ptr<void> borrow_memory(int device, size_t size);
void warn(const std::string& message);

}  // namespace kilnrt
#pragma GCC visibility pop
