// The ATen graph as PyTorch wrote it, with its weights.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kilnrt/base/bytes.h"
#include "kilnrt/base/shape.h"

#pragma GCC visibility push(default)
namespace kilnrt {
namespace aten {

struct Graph;

// An argument or a result of a node.
struct Argument {
  enum class Kind : uint8_t {
    none,
    name,  // a tensor or a symbolic number, defined earlier in the graph
    boolean,
    integer,
    real,
    string,  // also devices, layouts and memory formats, by PyTorch's names
    dtype,
    list,
    graph,
    unsupported  // `text` says what it is, such as "a complex number"
  };

  Kind kind = Kind::none;
  std::string text;
  Scalar number;
  DType dtype = DType::f32;
  std::vector<Argument> items;
  std::shared_ptr<const Graph> graph;
  bool is_complex = false;  // a number, as a list of its two parts; or a dtype, as that of each part
};

struct Node {
  std::string name;
  std::string target;  // such as "aten.conv2d.default", "_operator.mul" or "higher_order.cond"
  std::string source;  // the model's file and line, if known
  // By their names in the operator's schema. Those left at their defaults may be missing.
  std::vector<std::pair<std::string, Argument>> arguments;
  std::vector<Argument> results;
  bool stays_float32 = false;  // whatever precision is asked for
  std::string module = {};     // the path of the innermost submodule that it is in, such as "layer1.0.conv1"
};

// What tracing recorded of a named value.
struct Meta {
  enum class Kind : uint8_t { tensor, boolean, integer, real };
  // Empty where PyTorch's expression is not one of integers alone.
  using Size = std::optional<Expr>;

  Kind kind = Kind::tensor;
  DType dtype = DType::f32;
  std::vector<Size> sizes, strides;
  Size offset;
  Size value;               // of an integer
  std::string device;       // such as "cpu" or "cuda"
  std::string unsupported;  // such as "layout sparse_coo", if no network can hold the tensor
  bool is_complex = false;  // if so, the rest describes torch.view_as_real of it
};

struct Graph {
  std::vector<Argument> inputs, outputs;
  std::vector<Node> nodes;
  std::map<std::string, Meta> values;
};

// A parameter, a buffer or a tensor constant, dense and row-major. Tied weights share their bytes.
struct Weight {
  Type type;
  Bytes bytes;
  bool overlaps = false;  // it shared part of its memory with a weight that is not tied to it
};

struct Input {
  std::string name;    // in the graph
  std::string weight;  // its key in Program::weights, or empty for an argument of the caller's
};

struct Output {
  enum class Kind : uint8_t { result, weight_update, input_update };
  Kind kind = Kind::result;
  std::string target;  // the key of the weight or the name of the input that it replaces
};

}  // namespace aten

struct Program {
  aten::Graph graph;
  std::vector<aten::Input> inputs;    // one for each of the graph's
  std::vector<aten::Output> outputs;  // likewise
  std::map<std::string, aten::Weight> weights;

  // Asserts the conditions on sizes that tracing assumed. It has the graph's inputs and no outputs.
  aten::Graph assumptions;

  // How the flat inputs and outputs nest: PyTorch's serialized pytree specs, which are JSON.
  std::string in_spec, out_spec;
  std::vector<std::string> argument_names;  // of the model's forward method
  std::string torch_version;
  // Signature::input_layouts of the program that this one was rewritten from, whose writes it no longer
  // shows.
  std::string input_layouts = {};
};

std::ostream& operator<<(std::ostream& out, const Program& program);

}  // namespace kilnrt
#pragma GCC visibility pop
