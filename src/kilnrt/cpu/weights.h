#pragma once

#include <map>

#include "kilnrt/base/locks.h"
#include "kilnrt/cpu/pipeline.h"

namespace kilnrt::cpu {

struct Matrix;

// The constants of one routine, and the rearranged copies of them that all its launchers share.
class Weights {
 public:
  Weights(Constants constants, int threads)
      : threads(threads), constants_(std::move(constants)), plain_(constants_.size()) {}

  // Null unless the buffer is constant, and keep_copies() has kept it, or it is from add_buffer().
  void* address_of(kernel::BufferId buffer) const {
    return buffer >= 0 && buffer < plain_.size() ? plain_[buffer].get() : nullptr;
  }
  size_t count() const { return constants_.size(); }
  void drop(kernel::BufferId buffer) { constants_[buffer] = nullptr; }
  // In bytes; 0 unless the buffer is constant.
  int64_t size_of(kernel::BufferId buffer) const {
    return constant(buffer) ? static_cast<int64_t>(constant(buffer)->size()) : 0;
  }
  // Gives a copy a number after those of the plan's buffers, by which kernels can read it.
  kernel::BufferId add_buffer(Memory copy);

  // Ends compiling. The constants that are left, and the copies made so far, last as long as the routine.
  // Later copies last while a launcher uses them.
  void keep_copies();
  // The matrices that start at these byte offsets of a buffer, packed one after another. Null unless
  // the buffer is constant.
  Memory packed(kernel::BufferId buffer, const Matrix& matrix, const Sizes& offsets);

  const int threads;

 private:
  ConstantBuffer* constant(kernel::BufferId buffer) const {
    return buffer >= 0 && buffer < constants_.size() ? constants_[buffer].get() : nullptr;
  }
  // What `make` gives, unless this routine has it.
  Memory remember(kernel::BufferId buffer, const Sizes& key, const std::function<Memory()>& make);

  Constants constants_;
  std::vector<Memory> plain_;
  BriefMutex mutex_;
  std::map<std::pair<kernel::BufferId, Sizes>, Memory> copies_;
  std::vector<Memory> kept_;
  bool is_compiled_ = false;
};

}  // namespace kilnrt::cpu
