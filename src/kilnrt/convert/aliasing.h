// PyTorch's tensors can change and can share memory. The network's values do neither.
#pragma once

#include "kilnrt/network/network.h"
#include "kilnrt/program/program.h"

namespace kilnrt {

// A tensor of the program. Either it owns its memory, or it is a view: a function of its parent.
// A write goes up to the owner, and a read after a write computes the view again.
class Tensor {
 public:
  using View = std::function<Value(Value)>;

  Tensor(Value value, const aten::Meta* meta) : value_(value), meta_(meta), owner_(this) {}
  // `value` is view(parent.read()).
  Tensor(Tensor& parent, View view, Value value);
  Tensor(const Tensor&) = delete;
  Tensor& operator=(const Tensor&) = delete;

  Value read();
  // The value is cast and broadcast to fit.
  void write(Value value);

  Tensor& owner() const { return *owner_; }
  bool written() const { return owner_->version_ != 0; }
  // What tracing recorded of the owner, if anything.
  const aten::Meta* storage() const { return owner_->meta_; }

 private:
  Value value_;
  const aten::Meta* meta_ = nullptr;
  Tensor* owner_;
  Tensor* parent_ = nullptr;
  View view_;
  int version_ = 0;  // the number of writes to the owner that value_ takes in
};

// The axes from the outermost in memory to the innermost, if the elements fill it without gaps or overlap.
std::optional<Axes> memory_order(const aten::Meta& meta);
// Whether eager's reshape from one to the other is a view.
bool reshapes_in_place(const aten::Meta& from, const aten::Meta& to);
bool same_layout(const aten::Meta& a, const aten::Meta& b);

}  // namespace kilnrt
