// Version 2 of a .kiln file: its records, each a Protocol Buffers message, for the writer and the reader.
//
// To save a new member, add a field with its record's next number. To save a new kind of layer, add a
// record. Neither makes a new version. A number or a name that has been released keeps its meaning, and a
// new field's absent value must mean what files meant without it.
#pragma once  // internal

#include "kilnrt/runtime/file.h"
#include "kilnrt/runtime/format/fields.h"

namespace kilnrt::format {

// What has no struct elsewhere, or has one that holds pointers.
namespace stored {

struct RequiredField {
  std::string record;
  int64_t number;
  std::string name;
};

struct Section {
  std::string name;
  int64_t size;
  bool is_optional = false;
};

// The head of the file. The sections follow in this order, each padded to the alignment.
struct Contents {
  std::vector<RequiredField> required_fields;  // those that occur in this file
  std::vector<Section> sections;
};

// In the section "tensors", or in as many zeros as Engine::zeros says.
struct Tensor {
  int64_t offset, size;
  bool is_zero;
};

struct Constant {
  std::optional<int64_t> integer;
  std::optional<double> real;
  std::optional<bool> flag;
  std::optional<std::string> text;
};

// A constant, or one of Engine::expressions.
struct Size {
  int64_t constant;
  std::optional<int64_t> expression;
};

struct Symbol {
  std::string name;
  int64_t min, max;
};

// Its operands are constants or earlier expressions.
struct Expression {
  Expr::Kind kind;
  int64_t symbol;
  std::vector<Size> operands;
  std::vector<int64_t> coefficients;
  int64_t offset;
};

struct Attributes {
  std::string kind, record;
};

// Layers are referred to by their positions.
struct Layer {
  Op op;
  std::vector<int64_t> inputs;
  Type type;
  std::optional<Origin> origin;  // unless it is that of the layer before
};

struct Update {
  int64_t target, value;
};

struct Network {
  std::vector<Guard> guards;
  std::vector<Layer> layers;
  std::vector<int64_t> outputs;
  std::vector<Update> updates;
};

struct Weight {
  std::string name;
  WeightInfo info;
};

// The section "engine". The methods are encoded apart, since they fill the tables and need them.
struct Engine {
  std::string device;
  BackendOptions options;
  std::vector<Symbol> symbols;  // oldest first, since generated code depends on their order
  std::vector<Expression> expressions;
  int64_t zeros;
  std::vector<std::string> methods;
  bool keep_weights_apart;
};

}  // namespace stored

constexpr std::string_view engine_section = "engine", cache_section = "cache", tensor_section = "tensors";

KILNRT_RECORD(stored::Contents, "contents", field(1, "required_fields", r.required_fields),
              field(2, "sections", r.sections))
KILNRT_RECORD(stored::RequiredField, "required_field", field(1, "record", r.record),
              field(2, "number", r.number), field(3, "name", r.name))
KILNRT_RECORD(stored::Section, "section", field(1, "name", r.name), field(2, "size", r.size),
              field(3, "is_optional", r.is_optional))

KILNRT_RECORD(stored::Engine, "engine", field(1, "device", r.device), field(2, "options", r.options),
              field(3, "symbols", r.symbols), field(4, "expressions", r.expressions),
              field(5, "zeros", r.zeros), field(6, "methods", r.methods),
              optional(7, "keep_weights_apart", r.keep_weights_apart))
KILNRT_RECORD(BackendOptions, "options", field(1, "tf32_matmul", r.tf32_matmul),
              field(2, "tf32_convolution", r.tf32_convolution),
              optional(3, "thorough_tuning", r.thorough_tuning), Unsaved(r.threads))
KILNRT_RECORD(Model, "method", field(1, "name", r.name), field(2, "signature", r.signature),
              field(3, "weights", r.weights), field(4, "network", r.network),
              optional(5, "submodules", r.submodules), optional(6, "tuned_for", r.tuned_for))
KILNRT_RECORD(Submodule, "submodule", optional(1, "path", r.path), optional(2, "nodes", r.nodes))
KILNRT_RECORD(Signature, "signature", field(1, "inputs", r.inputs), field(2, "outputs", r.outputs),
              field(3, "in_spec", r.in_spec), field(4, "out_spec", r.out_spec),
              field(5, "argument_names", r.argument_names), field(6, "input_layouts", r.input_layouts))
KILNRT_RECORD(Port, "port", field(1, "kind", r.kind), field(2, "name", r.name),
              field(3, "constant", r.constant))
KILNRT_RECORD(stored::Weight, "weight", field(1, "name", r.name), field(2, "info", r.info))
KILNRT_RECORD(WeightInfo, "weight_info", field(1, "type", r.type), field(2, "group", r.group))

// --- Values

KILNRT_RECORD(Type, "type", field(1, "dtype", r.dtype), field(2, "shape", r.shape))
KILNRT_RECORD(stored::Tensor, "tensor", field(1, "offset", r.offset), field(2, "size", r.size),
              field(3, "is_zero", r.is_zero))
KILNRT_RECORD(stored::Constant, "value", field(1, "integer", r.integer), field(2, "real", r.real),
              field(3, "flag", r.flag), field(4, "text", r.text))
KILNRT_RECORD(stored::Size, "extent", field(1, "constant", r.constant), field(2, "expression", r.expression))
KILNRT_RECORD(stored::Symbol, "symbol", field(1, "name", r.name), field(2, "min", r.min),
              field(3, "max", r.max))
KILNRT_RECORD(stored::Expression, "expression", field(1, "kind", r.kind), field(2, "symbol", r.symbol),
              field(3, "operands", r.operands), field(4, "coefficients", r.coefficients),
              field(5, "offset", r.offset))

// --- Networks

KILNRT_RECORD(stored::Network, "network", field(1, "guards", r.guards), field(2, "layers", r.layers),
              field(3, "outputs", r.outputs), field(4, "updates", r.updates))
KILNRT_RECORD(Guard, "guard", field(1, "condition", r.condition), field(2, "message", r.message))
KILNRT_RECORD(stored::Update, "update", field(1, "target", r.target), field(2, "value", r.value))
KILNRT_RECORD(stored::Layer, "layer", field(1, "op", r.op), field(2, "inputs", r.inputs),
              field(3, "type", r.type), optional(4, "origin", r.origin))
KILNRT_RECORD(Origin, "origin", optional(1, "node", r.node), optional(2, "target", r.target),
              optional(3, "source", r.source))
KILNRT_RECORD(stored::Attributes, "op", field(1, "kind", r.kind), field(2, "attributes", r.record))
KILNRT_RECORD(op::Window, "window", field(1, "size", r.size), field(2, "stride", r.stride),
              field(3, "before", r.before), field(4, "dilation", r.dilation),
              field(5, "adaptive", r.adaptive))
KILNRT_RECORD(op::Call::Argument, "argument", field(1, "kind", r.kind), field(2, "integer", r.integer),
              field(3, "tensor", r.tensor), field(4, "real", r.real), field(5, "text", r.text))
KILNRT_RECORD(op::Call::Kernel, "kernel", field(1, "cubin", r.cubin),
              field(2, "architecture", r.architecture), field(3, "grid", r.grid),
              field(4, "threads", r.threads), field(5, "shared_bytes", r.shared_bytes))

// --- Layers. A record's name is the layer's kind.

KILNRT_RECORD(op::Input, "input", field(1, "name", r.name))
KILNRT_RECORD(op::Constant, "constant", field(1, "bytes", r.bytes), field(2, "name", r.name))
KILNRT_RECORD(op::State, "state", field(1, "initial", r.initial), field(2, "name", r.name))
KILNRT_RECORD(op::Literal, "literal", field(1, "value", r.value))
KILNRT_RECORD(op::Size, "size", field(1, "value", r.value))
KILNRT_RECORD(op::Iota, "iota")
KILNRT_RECORD(op::Seed, "seed")
KILNRT_RECORD(op::Map, "map", field(1, "function", r.fn))
KILNRT_RECORD(op::Reshape, "reshape")
KILNRT_RECORD(op::Permute, "permute", field(1, "order", r.order))
KILNRT_RECORD(op::Slice, "slice", field(1, "starts", r.starts), field(2, "steps", r.steps))
KILNRT_RECORD(op::Broadcast, "broadcast")
KILNRT_RECORD(op::Pad, "pad", field(1, "before", r.before))
KILNRT_RECORD(op::Concat, "concat", field(1, "axis", r.axis))
KILNRT_RECORD(op::Gather, "gather")
KILNRT_RECORD(op::Scatter, "scatter", field(1, "combine", r.combine))
KILNRT_RECORD(op::Reduce, "reduce", field(1, "function", r.fn), field(2, "axes", r.axes))
KILNRT_RECORD(op::Scan, "scan", field(1, "function", r.fn), field(2, "axis", r.axis))
KILNRT_RECORD(op::Sort, "sort", field(1, "axis", r.axis), field(2, "descending", r.descending))
KILNRT_RECORD(op::Pool, "pool", field(1, "kind", r.kind), field(2, "windows", r.windows))
KILNRT_RECORD(op::Softmax, "softmax", field(1, "axis", r.axis), field(2, "log", r.log))
KILNRT_RECORD(op::Normalization, "normalization", field(1, "axes", r.axes), field(2, "epsilon", r.epsilon),
              field(3, "centered", r.centered))
KILNRT_RECORD(op::Quantize, "quantize", field(1, "lowest", r.lowest), field(2, "highest", r.highest),
              field(3, "divides", r.divides))
KILNRT_RECORD(op::Dequantize, "dequantize", field(1, "packed", r.packed))
KILNRT_RECORD(op::Matmul, "matmul", optional(1, "fast_accumulation", r.fast_accumulation))
KILNRT_RECORD(op::GroupedMatmul, "grouped_matmul")
KILNRT_RECORD(op::Convolution, "convolution", field(1, "windows", r.windows), field(2, "groups", r.groups),
              field(3, "transposed", r.transposed))
// A saved network is not yet lowered.
KILNRT_RECORD(op::Attention, "attention", field(1, "scale", r.scale), field(2, "causal", r.causal),
              Unsaved(r.spelled_out), Unsaved(r.fill), Unsaved(r.mask_is_packed), Unsaved(r.formula),
              Unsaved(r.formula_operands))
KILNRT_RECORD(op::Bind, "bind", field(1, "symbol", r.symbol))
KILNRT_RECORD(op::Check, "check", field(1, "message", r.message))
KILNRT_RECORD(op::If, "if", field(1, "then", r.then_branch), field(2, "else", r.else_branch))
KILNRT_RECORD(op::While, "while", field(1, "condition", r.condition), field(2, "body", r.body))
KILNRT_RECORD(op::Call, "call", field(1, "name", r.name), field(2, "arguments", r.arguments),
              field(3, "outputs", r.outputs), field(4, "changed", r.changed), field(5, "kernel", r.kernel))
KILNRT_RECORD(op::Result, "result", field(1, "index", r.index))

#undef KILNRT_RECORD

template <typename T>
concept HasRecord = requires(T& value) { record_of(value); };

// --- Enumerations are saved by name. Dtypes and functions have theirs already.

template <typename Enum>
using Names = std::map<Enum, std::string_view>;

inline const Names<Port::Kind>& names_of(Port::Kind /*any*/) {
  using enum Port::Kind;
  static const Names<Port::Kind> names = {
      {tensor, "tensor"}, {number, "number"}, {constant, "constant"}, {complex, "complex"}};
  return names;
}

inline const Names<op::Pool::Kind>& names_of(op::Pool::Kind /*any*/) {
  using enum op::Pool::Kind;
  static const Names<op::Pool::Kind> names = {{sum, "sum"}, {max, "max"}, {argmax, "argmax"}};
  return names;
}

inline const Names<op::Call::Argument::Kind>& names_of(op::Call::Argument::Kind /*any*/) {
  using enum op::Call::Argument::Kind;
  static const Names<op::Call::Argument::Kind> names = {
      {none, "none"}, {tensor, "tensor"}, {boolean, "boolean"}, {integer, "integer"},
      {real, "real"}, {text, "text"},     {dtype, "dtype"},     {list, "list"}};
  return names;
}

inline const Names<Expr::Kind>& names_of(Expr::Kind /*any*/) {
  using enum Expr::Kind;
  static const Names<Expr::Kind> names = {
      {symbol, "symbol"}, {sum, "sum"}, {product, "product"}, {floordiv, "floordiv"},
      {mod, "mod"},       {min, "min"}, {max, "max"}};
  return names;
}

template <typename T>
concept HasNames = requires(T value) { names_of(value); };

}  // namespace kilnrt::format
