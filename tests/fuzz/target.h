// Each target defines `parse`. Refusing the input is fine; any other exception, or a crash, is a finding.
#pragma once

#include <cstdint>
#include <string_view>

#include "kilnrt/base/error.h"

void parse(std::string_view input);

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    parse({reinterpret_cast<const char*>(data), size});
  } catch (const kilnrt::FormatError&) {
  } catch (const kilnrt::UnsupportedError&) {
  }
  return 0;
}
