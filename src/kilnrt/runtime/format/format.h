// What every version of a .kiln file has in common. docs/engine-files.md lays the file out.
#pragma once  // internal

#include <string_view>

#include "kilnrt/base/error.h"
#include "kilnrt/runtime/file.h"

#pragma GCC visibility push(default)
namespace kilnrt::format {

constexpr std::string_view magic = "\x89KILN\r\n\x1a";
// New fields, layers and sections do not change it: see records.h.
constexpr uint64_t version = 2;
constexpr size_t data_alignment = 256;

// The head follows, then the body from the next aligned place, then the XXH3 checksum of all before it.
struct Header {
  char magic[8];
  uint64_t version, file_size, head_size;
};

constexpr size_t align(size_t size) { return (size + data_alignment - 1) / data_alignment * data_alignment; }

inline Bytes part_of(const Bytes& whole, size_t offset, size_t size) {
  return {{whole.data, static_cast<const char*>(whole.data.get()) + offset}, size};
}

inline std::string_view text_of(const Bytes& bytes) {
  return {static_cast<const char*>(bytes.data.get()), bytes.size};
}

// Visits bytes on the host in pieces. It obeys check_interrupt, and leaves none of a mapped file resident.
void stream(const Bytes& bytes, const Sink& visit);

// The file names a layer, a dtype or some such that a later version may have added.
struct Unknown : Error {
  using Error::Error;
};

// These throw Unknown, or Error if the file is malformed.
SavedEngine read_version1(std::string_view head, const Bytes& body);
SavedEngine read_version2(std::string_view head, const Bytes& body);

}  // namespace kilnrt::format
#pragma GCC visibility pop
