// The text of one kernel as it is written, and the parameters that it has come to need. Buffers,
// symbols and variables are numbered as they appear, so equal kernels have equal text, and no name
// from the model is ever in it.
#pragma once

#include "kilnrt/base/error.h"
#include "kilnrt/cuda/tactic.h"

namespace kilnrt::cuda {

// A file of device code, by its name without ".cuh".
std::string_view device_file(std::string_view name);
// What comes before every kernel. `machine` is the file that stands for the hardware.
std::string prelude_for(std::string_view machine);

// The C types that hold a value in memory and in a register.
const char* stored_type(DType dtype);
const char* held_type(DType dtype);
std::string literal_text(const Scalar& value, DType dtype);

class Source {
 public:
  explicit Source(const Setting& setting) : setting_(setting) {}

  const Setting& setting() const { return setting_; }

  std::string buffer(kernel::BufferId id, DType dtype);
  // From now on the buffer is at `pointer`, in shared memory.
  void share(kernel::BufferId id, std::string pointer) { shared_[id] = std::move(pointer); }
  bool is_shared(kernel::BufferId id) const { return shared_.contains(id); }
  std::string address(const kernel::View& view) {
    return str("(", buffer(view.buffer, view.dtype), " + ", index(view.offset), ")");
  }
  // A number that the text does not depend on.
  std::string parameter(const Expr& value);
  // As a C expression of type I, which is int unless some index needs more.
  std::string index(const Expr& e);
  const std::string& name(const Expr& variable);
  void rename(const Expr& variable, std::string text) { names_[variable] = std::move(text); }
  // Tells of an index that the fixed part of a kernel works out for itself.
  void reaches(const Expr& magnitude);
  // Whether the kernel may count on the condition. If so, it serves only the sizes that meet it.
  bool assume(const Expr& condition);

  template <typename... Parts>
  void line(const Parts&... parts) {
    text_ += str(parts...) + '\n';
  }
  template <typename T>
  void define(const char* macro, const T& value) {
    line("#define ", macro, " ", value);
  }
  void define(const char* macro, const Expr& value) { define(macro, index(value)); }

  // `headers` come before the parameters' struct.
  Launch finish(std::string entry, const Expr& blocks, int threads, std::vector<TensorMap> maps = {},
                std::string_view headers = {});

 private:
  Expr magnitude(const Expr& e);
  bool assume_narrow_indices();
  std::string text_of(const Expr& e);
  std::string division(const Expr& e);

  const Setting& setting_;
  std::string text_;
  std::vector<std::pair<kernel::BufferId, DType>> buffers_;
  std::map<kernel::BufferId, std::string> shared_;
  Shape numbers_, conditions_;
  ExprMap<std::string> names_;
  std::set<Expr, ExprOrder> magnitudes_;  // those that may not fit in an int
};

}  // namespace kilnrt::cuda
