#include "kilnrt/program/archive.h"

#include <zip.h>

#include <algorithm>

#include "kilnrt/base/error.h"
#include "kilnrt/base/hooks.h"
#include "kilnrt/program/limits.h"

namespace kilnrt {
namespace {

[[noreturn]] void damaged(const std::string& name, const char* why) {
  fail<FormatError>("cannot read ", name.substr(1), " in the archive: ", why);
}

}  // namespace

std::shared_ptr<const Archive> Archive::open(const std::string& path) {
  zip_t* opened = zip_open(path.c_str(), ZIP_RDONLY, nullptr);
  return std::shared_ptr<const Archive>(opened != nullptr ? new Archive(opened) : nullptr);
}

Archive::Archive(zip* opened) : zip_(opened, zip_discard) {
  for (zip_int64_t i = 0; i < zip_get_num_entries(zip_.get(), 0); ++i) {
    const char* raw = zip_get_name(zip_.get(), i, ZIP_FL_ENC_GUESS);
    std::string name = str("/", raw == nullptr ? "" : raw);
    std::ranges::replace(name, '\\', '/');
    if (name.starts_with("/__MACOSX/")) continue;
    require<FormatError>(entries_.emplace(name, i).second, "the archive holds ", name.substr(1), " twice");
  }
}

std::optional<std::string> Archive::folder_of(std::string_view name) const {
  for (const auto& [entry, index] : entries_) {
    if (entry.ends_with(name)) return entry.substr(0, entry.size() - name.size());
  }
  return {};
}

uint64_t Archive::size_of(const std::string& name) const {
  zip_stat_t stat;
  require<FormatError>(has(name), "the archive lacks ", name.substr(1));
  if (zip_stat_index(zip_.get(), entries_.at(name), 0, &stat) != 0) damaged(name, zip_strerror(zip_.get()));
  if (stat.comp_method == ZIP_CM_STORE && stat.encryption_method == ZIP_EM_NONE &&
      stat.size != stat.comp_size) {
    damaged(name, "its sizes disagree");
  }
  return stat.size;
}

Bytes Archive::read(const std::string& name) const {
  const std::lock_guard lock(mutex_);
  const uint64_t size = size_of(name);
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file(
      zip_fopen_index(zip_.get(), entries_.at(name), 0), zip_fclose);
  if (!file) damaged(name, zip_strerror(zip_.get()));
  // Asking for a byte more takes libzip to the end, where it compares the checksum.
  const std::shared_ptr<void> memory = allocate_host(size + 1);
  constexpr uint64_t piece = 1 << 20;
  uint64_t done = 0;
  for (zip_int64_t count = 1; count != 0 && done <= size; done += count) {
    count = zip_fread(file.get(), static_cast<char*>(memory.get()) + done, std::min(piece, size + 1 - done));
    if (count < 0) damaged(name, zip_file_strerror(file.get()));
    check_interrupt();
  }
  if (done != size) damaged(name, "its length is wrong");
  return {memory, size};
}

std::string Archive::read_text(const std::string& name) const {
  require<FormatError>(size_of(name) <= aten::limits::json_bytes, name.substr(1), " is larger than ",
                       aten::limits::json_bytes >> 20, " MiB, the limit");
  const Bytes bytes = read(name);
  return {static_cast<const char*>(bytes.data.get()), bytes.size};
}

}  // namespace kilnrt
