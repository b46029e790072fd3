// What the files of the C API share.
#pragma once  // internal

#include "kilnrt/base/hooks.h"
#include "kilnrt/capi/kilnrt.h"
#include "kilnrt/capi/python.h"
#include "kilnrt/runtime/engine.h"

namespace kilnrt::capi {

// Keeps the message for kilnrt_last_error.
kilnrt_status failure(kilnrt_status status, const char* message);

// No exception may cross into C.
template <typename Work>
kilnrt_status guarded(const Work& work) noexcept {
  try {
    refuse_in_signal_handler();
    work();
    return KILNRT_OK;
  } catch (const UnsupportedError& error) {
    return failure(KILNRT_UNSUPPORTED_ERROR, error.what());
  } catch (const InputError& error) {
    return failure(KILNRT_INPUT_ERROR, error.what());
  } catch (const FormatError& error) {
    return failure(KILNRT_FORMAT_ERROR, error.what());
  } catch (const Interrupted& error) {
    return failure(KILNRT_INTERRUPTED, error.what());
  } catch (const std::bad_alloc&) {
    return failure(KILNRT_ERROR, "out of memory");
  } catch (const std::logic_error& error) {
    return failure(KILNRT_ERROR,
                   str("a fault in KilnRT itself, which is worth reporting: ", error.what()).c_str());
  } catch (const std::exception& error) {
    return failure(KILNRT_ERROR, error.what());
  }
}

template <typename T>
T* given(T* pointer, const char* name) {
  if (pointer == nullptr) fail<InputError>("the argument '", name, "' is NULL");
  return pointer;
}

template <typename T>
std::span<T> given(T* items, size_t count, const char* name) {
  return {count > 0 ? given(items, name) : nullptr, count};
}

Engine& engine_of(const kilnrt_engine* engine);
Place place_of(const kilnrt_tensor& tensor);
TensorView view_of(const kilnrt_tensor& tensor);

}  // namespace kilnrt::capi
