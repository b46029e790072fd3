// Bytes that are fetched when they are needed: from a caller's tensor, an archive or an engine's device.
#pragma once

#include "kilnrt/base/bytes.h"

#pragma GCC visibility push(default)
namespace kilnrt {

struct Location {
  const void* address = nullptr;
  bool on_host = false;

  bool operator==(const Location&) const = default;
};

class ByteSource {
 public:
  virtual ~ByteSource() = default;
  // On the host. Any thread may ask.
  virtual Bytes fetch() const = 0;
  // Where they lie as they are, if they do anywhere.
  virtual Location location() const { return {}; }
  // Whether they, and what fetch() gives, depend on memory that the caller owns.
  virtual bool is_borrowed() const { return false; }
};

inline Location location_of(const Bytes& bytes) {
  return bytes.source ? bytes.source->location() : Location{bytes.data.get(), true};
}

inline bool is_borrowed(const Bytes& bytes) { return bytes.source && bytes.source->is_borrowed(); }

}  // namespace kilnrt
#pragma GCC visibility pop
