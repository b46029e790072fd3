// Reading and writing whole files.
#pragma once  // internal

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>

#include "kilnrt/base/bytes.h"
#include "kilnrt/base/last_removal.h"

#pragma GCC visibility push(default)
namespace kilnrt {

// Read-only. Throws Error if the path is not a regular file that can be read.
Bytes map_file(const std::string& path);

// Writes it all, and obeys check_interrupt if it is large. `name` is for errors.
void write_all(int descriptor, const void* data, size_t size, const std::string& name);

// What writing to `path` would write to: symbolic links at its end are followed, even to nothing.
std::string follow_links(const std::string& path);

// Is written as a draft in its path's folder, and takes the path's place only when it is whole and on the
// disk. It has the permissions of the file that it replaces, and that file's owner where it may.
class AtomicFile {
 public:
  // A nameless draft vanishes with its process. Where the file system has none, the draft is named, and
  // goes when a signal ends the process. What SIGKILL leaves is removed by the next writer of the same path.
  enum class Draft : uint8_t { nameless, named };

  // If there is no file to replace, the permissions are those of `like`, or else the default.
  explicit AtomicFile(std::string path, const std::string& like = {}, Draft draft = Draft::nameless);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(const void* data, size_t size);
  void commit() {
    sync();
    publish();
  }
  // The slow half, and the last chance for an interrupt. A file that checks its own contents needs none.
  void sync();
  void publish();

 private:
  void name_draft();
  void open_named(mode_t mode);
  [[noreturn]] void refuse() const;

  std::string path_, target_, draft_;
  std::optional<LastRemoval> removal_;
  int descriptor_ = -1;
  size_t unflushed_ = 0;
};

// Writes a whole file through AtomicFile.
void write_file(const std::string& path, std::string_view contents);

}  // namespace kilnrt
#pragma GCC visibility pop
