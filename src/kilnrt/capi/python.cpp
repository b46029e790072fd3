// How the library calls Python, for python/kilnrt/core/native.py. It is no part of the public C interface.
//
// A ctypes callback drops any exception that leaves it, and a signal's can arise before its first `try`.
// These callbacks keep the exception instead, until kilnrt_python_reraise. Their `user` is the callable.

#include "kilnrt/capi/python.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <utility>

#include "kilnrt/base/hooks.h"
#include "kilnrt/capi/kilnrt.h"

namespace kilnrt {
namespace {

using Object = void*;

// Functions of Python's stable ABI, handed over so that the library links no version of it.
struct Python {
  int (*is_initialized)();
  int (*take_gil)();
  void (*release_gil)(int);
  void* (*save_thread)();
  void (*restore_thread)(void*);
  int (*check_signals)();
  Object (*call_function)(Object, const char* format, ...);
  void* (*as_address)(Object);
  void (*release)(Object);
  void (*fetch_exception)(Object*, Object*, Object*);
  void (*restore_exception)(Object, Object, Object);
};

struct Exception {
  Object type = nullptr, value = nullptr, traceback = nullptr;
};

Python python;
std::atomic<pthread_t> main_thread;
thread_local Exception raised;
thread_local bool in_signal_handler = false;

// `work` gives false if it has raised an exception. Only a thread's first one is kept.
template <typename Work>
bool with_gil(const Work& work) {
  if (python.is_initialized() == 0) return false;
  try {
    const int gil = python.take_gil();
    const Exception earlier = std::exchange(raised, {});  // Python may free an engine meanwhile
    const bool succeeded = work();
    if (!succeeded) python.fetch_exception(&raised.type, &raised.value, &raised.traceback);
    if (earlier.type != nullptr) {
      const Exception later = std::exchange(raised, {});
      for (Object part : {later.type, later.value, later.traceback}) python.release(part);
      raised = earlier;
    }
    python.release_gil(gil);
    return succeeded;
  } catch (...) {
    // An interpreter that is exiting unwinds any daemon thread that asks for the GIL. Unwinding on through
    // the library would abort the process, so the thread waits here for its end.
    while (true) pause();
  }
}

// If `address` is given, it receives the integer that the callable returns.
template <typename... Arguments>
bool call(Object callable, void** address, const char* format, Arguments... arguments) {
  return with_gil([&] {
    Object result = python.call_function(callable, format, arguments...);
    if (result == nullptr) return false;
    if (address != nullptr) *address = python.as_address(result);
    python.release(result);
    return true;
  });
}

template <typename... Arguments>
bool call_unless_raised(Object callable, const char* format, Arguments... arguments) {
  return raised.type == nullptr && call(callable, nullptr, format, arguments...);
}

// Python runs signal handlers on its main thread alone, so no other takes the GIL.
bool should_stop() {
  if (raised.type == nullptr && pthread_equal(pthread_self(), main_thread) != 0) {
    in_signal_handler = true;
    with_gil([] { return python.check_signals() == 0; });
    in_signal_handler = false;
  }
  return raised.type != nullptr;
}

}  // namespace

void refuse_in_signal_handler() {
  require(!in_signal_handler,
          "a signal handler cannot use KilnRT while it interrupts a call or a build: set a flag, or raise");
}

}  // namespace kilnrt

using namespace kilnrt;

#pragma GCC visibility push(default)
extern "C" {

// Again in the child of a fork, where the main thread is the one that forked.
void kilnrt_python_start(const Python* functions, pthread_t main) {
  python = *functions;
  main_thread = main;
  set_interrupt_hook(should_stop);
}

// The callables must live as long as the interpreter.
void kilnrt_python_set_hooks(Object show, Object release, Object lend, Object take_back) {
  set_warning_hook([=](const std::string& message) { call_unless_raised(show, "y", message.c_str()); });
  set_memory_hook([=] { call_unless_raised(release, "()"); });
  set_lender_hook([=](int device, size_t size) -> std::shared_ptr<void> {
    void* address = nullptr;
    if (raised.type == nullptr) call(lend, &address, "in", device, size);
    if (address == nullptr) return nullptr;
    return {address, [=](void* lent) { call(take_back, nullptr, "n", lent); }};
  });
}

// With the GIL held. As a ctypes `errcheck` it runs before any Python code can.
int kilnrt_python_reraise(int status) {
  if (raised.type != nullptr) {
    const Exception exception = std::exchange(raised, {});
    python.restore_exception(exception.type, exception.value, exception.traceback);
  }
  return status;
}

// With the GIL held. It saves a call the cost of an `errcheck`.
int kilnrt_python_run(kilnrt_engine* engine, const kilnrt_call* call) {
  void* thread = python.save_thread();
  const int status = kilnrt_run(engine, call);
  python.restore_thread(thread);
  return kilnrt_python_reraise(status);
}

void kilnrt_python_allocate(Object callable, size_t index, kilnrt_tensor* tensor) {
  call_unless_raised(callable, "nn", index, tensor);
}

int kilnrt_python_write(Object callable, const void* data, size_t size) {
  return call_unless_raised(callable, "nn", data, size) ? 0 : 1;
}

void kilnrt_python_report(Object callable, const kilnrt_unsupported_node* node) {
  call_unless_raised(callable, "n", node);
}

const char* kilnrt_python_function(Object callable, const kilnrt_invocation* invocation) {
  return call_unless_raised(callable, "n", invocation) ? nullptr : "Python raised an exception";
}

void kilnrt_python_convert(Object callable, void* session, const char* node) {
  call_unless_raised(callable, "ny", session, node);
}
}
#pragma GCC visibility pop
