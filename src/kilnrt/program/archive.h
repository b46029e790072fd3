// A zip archive, such as a .pt2 or an .npz file. Any number of threads may read it.
#pragma once  // internal

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "kilnrt/base/bytes.h"
#include "kilnrt/base/locks.h"

struct zip;

#pragma GCC visibility push(default)
namespace kilnrt {

// Damage is a FormatError.
class Archive {
 public:
  // Null if the file cannot be opened as an archive.
  static std::shared_ptr<const Archive> open(const std::string& path);

  // The entries' names, each after a slash, and their positions.
  const std::map<std::string, int64_t>& entries() const { return entries_; }
  bool has(const std::string& name) const { return entries_.contains(name); }
  // The folder that holds `name`, at any depth.
  std::optional<std::string> folder_of(std::string_view name) const;

  uint64_t size_of(const std::string& name) const;
  Bytes read(const std::string& name) const;
  // Within the limit for a program's JSON.
  std::string read_text(const std::string& name) const;

 private:
  explicit Archive(zip* opened);

  std::unique_ptr<zip, void (*)(zip*)> zip_;
  std::map<std::string, int64_t> entries_;
  mutable LongMutex mutex_;  // for reads
};

}  // namespace kilnrt
#pragma GCC visibility pop
