// The errors that reach users, and the helper that words them.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#pragma GCC visibility push(default)
namespace kilnrt {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The model needs something that KilnRT cannot do exactly.
struct UnsupportedError : Error {
  using Error::Error;
};

// A call's arguments do not fit the engine. The engine stays usable.
struct InputError : Error {
  using Error::Error;
};

// A file is damaged, or is not what it was taken for.
struct FormatError : Error {
  using Error::Error;
};

// These have hundreds of instances, which a program makes for itself.
#pragma GCC visibility push(hidden)

// The parts, streamed one after another.
template <typename... Parts>
std::string str(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

template <typename Range>
std::string join(const Range& items, const char* separator = ", ") {
  std::ostringstream out;
  const char* before = "";
  for (const auto& item : items) {
    out << before << item;
    before = separator;
  }
  return out.str();
}

template <typename E = Error, typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw E(str(parts...));
}

template <typename E = Error, typename... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) fail<E>(parts...);
}

#pragma GCC visibility pop
}  // namespace kilnrt
#pragma GCC visibility pop
