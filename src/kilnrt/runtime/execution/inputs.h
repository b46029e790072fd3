// Checks a call's inputs, and works out the size symbols from their shapes, in plain integers.
#pragma once  // internal

#include "kilnrt/network/network.h"
#include "kilnrt/runtime/tensor.h"

#pragma GCC visibility push(default)
namespace kilnrt {

// Numbers the size symbols, so that a call can keep their values in an array.
class Slots {
 public:
  int of(const Expr& symbol);
  const Shape& symbols() const { return symbols_; }

 private:
  ExprMap<int> slots_;
  Shape symbols_;
};

class InputBinder {
 public:
  InputBinder(const Network& network, Slots& slots);

  // Fills the slots of symbols(). Throws InputError if the inputs do not fit.
  void bind(std::span<const TensorView> inputs, std::span<int64_t> values) const;
  // Throws InputError if an input has no memory, or if one that the model changes overlaps another.
  void check_memory(std::span<const TensorView> inputs) const;

  const Shape& symbols() const { return symbols_; }
  // What bind() leaves unchecked: sizes that are not a multiple of one symbol plus a constant.
  const std::vector<Guard>& guards() const { return guards_; }
  bool is_updated(int port) const { return ports_[port].is_updated; }

 private:
  struct Port {
    std::string name;
    Type type;
    bool is_updated = false;
  };

  // An axis whose size is scale * symbol + offset, or just the offset.
  struct Axis {
    int port, axis;
    int slot = -1;
    int64_t scale = 0, offset = 0;
    Range range = {};  // of the symbol
    int source = -1;   // the earlier axis that gave the symbol its value, if any did
  };

  void add_axis(int port, int axis, Slots& slots);
  [[noreturn]] void refuse(const Axis& axis, std::span<const TensorView> inputs,
                           std::span<const int64_t> values) const;

  std::vector<Port> ports_;
  std::vector<Axis> axes_;
  Shape symbols_;
  std::vector<Guard> guards_;
};

}  // namespace kilnrt
#pragma GCC visibility pop
