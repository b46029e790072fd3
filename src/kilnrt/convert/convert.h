// From an ATen program to a network.
#pragma once

#include "kilnrt/network/network.h"
#include "kilnrt/program/program.h"

#pragma GCC visibility push(default)
namespace kilnrt {

struct ConvertOptions {
  // f16 or bf16: the type that a float32 model computes in. Inputs and outputs keep their types.
  std::optional<DType> precision;
};

// One of the model's flattened arguments or results. Those that are not constants stand, in order,
// for the network's inputs or outputs.
struct Port {
  enum class Kind : uint8_t {
    tensor,
    // A Python number known only at run time. An output is a rank-0 bool, i64 or f64 tensor. An input
    // is an integer n, which the network takes as an empty u8 tensor of shape [n, 0].
    number,
    // Fixed when the model was exported: a call must pass the same value.
    constant,
    // A complex tensor. The network's has a last axis more, with the real and the imaginary part.
    complex
  };
  using Constant = std::variant<std::monostate /* None */, bool, int64_t, double, std::string>;

  Kind kind = Kind::tensor;
  std::string name;
  Constant constant;
};

struct Signature {
  std::vector<Port> inputs, outputs;
  std::string in_spec, out_spec;  // as in Program
  std::vector<std::string> argument_names;
  // For callers whose tensors have strides: the layouts of inputs that the results depend on, and those that
  // the model changes. It is JSON, or empty if there are none.
  std::string input_layouts = {};
};

// The sizes of the network's inputs are constants, symbols that carry their ranges, or a * symbol + b.
struct Converted {
  std::unique_ptr<Network> network;
  Signature signature;
};

// Throws one UnsupportedError that lists every node that cannot be converted.
Converted convert(const Program& program, const ConvertOptions& options = {});

struct UnsupportedNode {
  Origin origin;
  std::string reason;
  // The index in Program::graph.nodes of the node, or of the one whose subgraph holds it. It is -1 for
  // an input or an output.
  int position;
  bool has_converter;  // if so, the operator is known and these arguments are refused
};

// What `convert` would refuse. It needs no weights and takes milliseconds.
std::vector<UnsupportedNode> unsupported_nodes(const Program& program);

// Signature::input_layouts as `convert` would give it. It needs no weights. Throws UnsupportedError if the
// program uses memory in a way that neither decomposing its operators nor leaving some to PyTorch would keep.
std::string input_layouts(const Program& program);

// The operators in the registry, sorted: "aten.add" stands for all its overloads, "aten.max.dim" for one.
std::vector<std::string> supported_operators();

}  // namespace kilnrt
#pragma GCC visibility pop
