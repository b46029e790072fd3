// Whole .pt2 files.
#include <sys/mman.h>
#include <unistd.h>

#include "kilnrt/program/read.h"
#include "target.h"

void parse(std::string_view input) {
  static const int file = memfd_create("model.pt2", 0);
  kilnrt::require(ftruncate(file, 0) == 0 && pwrite(file, input.data(), input.size(), 0) == std::ssize(input),
                  "cannot write the input");
  kilnrt::read_pt2(kilnrt::str("/proc/self/fd/", file));
}
