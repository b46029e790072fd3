// The network: a strongly typed, functional graph of layers, free of PyTorch.
#pragma once

#include <deque>
#include <functional>
#include <string>
#include <unordered_map>
#include <vector>

#include "kilnrt/network/layers.h"

#pragma GCC visibility push(default)
namespace kilnrt {

struct Layer;

// A layer's result. It is a handle, valid while its network lives; the default is no value.
class Value {
 public:
  Value() = default;
  explicit Value(const Layer* layer) : layer_(layer) {}

  explicit operator bool() const { return layer_ != nullptr; }
  const Layer* operator->() const { return layer_; }
  const Layer& operator*() const { return *layer_; }
  bool operator==(const Value&) const = default;

  Network& network() const;
  const Type& type() const;
  DType dtype() const { return type().dtype; }
  const Shape& shape() const { return type().shape; }
  int rank() const { return static_cast<int>(shape().size()); }
  const Expr& size(int axis) const { return shape().at(axis < 0 ? axis + rank() : axis); }

  // The attributes, if the layer is of this kind.
  template <typename Kind>
  const Kind* as() const;

 private:
  const Layer* layer_ = nullptr;
};

using Values = std::vector<Value>;

// Where in the model a layer comes from. The text is the model's: never let it become code.
struct Origin {
  std::string node;    // the graph node's name
  std::string target;  // its operator, such as "aten.conv2d.default"
  std::string source;  // the model's file and line, if known
};

struct Layer {
  Op op;
  Values inputs;
  Type type;
  std::shared_ptr<const Origin> origin;
  int id;  // its position in the network
  Network* network;
};

// A condition on sizes, checked as soon as its symbols have values.
struct Guard {
  Expr condition;
  std::string message;
};

// After a call, an Input or a State holds `value`.
struct Update {
  Value target, value;
};

class Network {
 public:
  Network() = default;
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;

  // Appends a verified layer, or finds an equal one. Prefer the functions of builder.h.
  Value add(Op op, Values inputs, Type type);
  // Throws Error at once if the condition can never hold.
  void guard(const Expr& condition, const std::string& message);

  // Each after its inputs, and after the Bind of any symbol that it uses.
  const std::deque<Layer>& layers() const { return layers_; }
  const Values& inputs() const { return inputs_; }
  const std::vector<Guard>& guards() const { return guards_; }

  Values outputs;
  std::vector<Update> updates;
  std::shared_ptr<const Origin> origin = std::make_shared<Origin>();  // given to new layers

 private:
  std::deque<Layer> layers_;
  Values inputs_;
  std::vector<Guard> guards_;
  std::unordered_multimap<size_t, Value> by_hash_;
};

// Throws Error if the layer's inputs, attributes and type disagree. Sizes that it cannot prove equal
// become guards of the network.
void verify(const Layer& layer);

std::ostream& operator<<(std::ostream& out, const Network& network);

inline Network& Value::network() const { return *layer_->network; }
inline const Type& Value::type() const { return layer_->type; }

template <typename Kind>
const Kind* Value::as() const {
  return std::get_if<Kind>(&layer_->op);
}

}  // namespace kilnrt
#pragma GCC visibility pop
