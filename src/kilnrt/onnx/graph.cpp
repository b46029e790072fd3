#include "kilnrt/onnx/graph.h"

#include <algorithm>
#include <filesystem>
#include <functional>
#include <protozero/pbf_writer.hpp>
#include <set>

#include "kilnrt/base/disk.h"
#include "kilnrt/base/error.h"
#include "kilnrt/base/hooks.h"

namespace kilnrt::onnx {
namespace {

using Message = protozero::pbf_writer;

// The first set in which Conv takes bfloat16.
constexpr int64_t ir_version = 10, operator_set = 22;
constexpr size_t largest_message = INT32_MAX;

// The field numbers of onnx.proto.
// clang-format off
namespace model { enum : uint8_t { ir_version = 1, producer = 2, graph = 7, operator_set = 8 }; }
namespace set { enum : uint8_t { version = 2 }; }
namespace graph { enum : uint8_t { node = 1, name = 2, initializer = 5, input = 11, output = 12 }; }
namespace node { enum : uint8_t { input = 1, output, name, op, attribute, doc }; }
namespace attribute { enum : uint8_t { name = 1, real, integer, graph = 6, integers = 8, kind = 20 }; }
namespace tensor { enum : uint8_t { size = 1, dtype, name = 8, raw, external = 13, location }; }
namespace entry { enum : uint8_t { key = 1, value }; }
namespace info { enum : uint8_t { name = 1, type }; }
namespace type { enum : uint8_t { tensor = 1 }; }
namespace tensor_type { enum : uint8_t { dtype = 1, shape }; }
namespace shape { enum : uint8_t { axis = 1 }; }
namespace axis { enum : uint8_t { size = 1, name }; }
// clang-format on

class Writer {
 public:
  using Sink = std::function<void(const void* data, size_t size)>;

  Writer(Sink data, std::string data_name) : data_(std::move(data)), data_name_(std::move(data_name)) {}

  void write(Message out, const Graph& in, const Name& name, bool is_top) {
    out.add_string(graph::name, name);
    for (const Node& one : in.nodes) write({out, graph::node}, one);
    for (const Tensor& one : in.initializers) write({out, graph::initializer}, one);
    for (const Tensor& one : in.inputs) declare({out, graph::input}, one, is_top);
    for (const Tensor& one : in.outputs) declare({out, graph::output}, one, false);
  }

 private:
  void write(Message out, const Node& in) {
    for (const Name& name : in.inputs) out.add_string(node::input, name);
    for (const Name& name : in.outputs) out.add_string(node::output, name);
    out.add_string(node::name, in.outputs.front());
    out.add_string(node::op, in.op);
    out.add_string(node::doc, in.origin->target);
    for (const auto& [name, value] : in.attributes) {
      constexpr int kinds[] = {2, 1, 7, 5};  // in the order of Attribute's alternatives
      Message field(out, node::attribute);
      field.add_string(attribute::name, name);
      field.add_enum(attribute::kind, kinds[value.index()]);
      if (const auto* integer = std::get_if<int64_t>(&value)) field.add_int64(attribute::integer, *integer);
      if (const auto* real = std::get_if<float>(&value)) field.add_float(attribute::real, *real);
      if (const auto* list = std::get_if<Integers>(&value)) {
        for (const int64_t integer : *list) field.add_int64(attribute::integers, integer);
      }
      if (const auto* nested = std::get_if<std::shared_ptr<Graph>>(&value)) {
        write({field, attribute::graph}, **nested, str(in.outputs.front(), ".", name), false);
      }
    }
  }

  void write(Message out, const Tensor& in) {
    // Shape inference reads small tensors, such as axes, and cannot open a file for them.
    constexpr size_t least_external = 1024, page = 4096;
    for (const Expr& size : in.type.shape) out.add_int64(tensor::size, size.value());
    out.add_int64(tensor::dtype, code_of(in.type.dtype));
    out.add_string(tensor::name, in.name);
    check_interrupt();
    const Bytes host = in.bytes.on_host();
    if (data_ == nullptr || in.bytes.size < least_external) {
      out.add_bytes(tensor::raw, static_cast<const char*>(host.data.get()), in.bytes.size);
      return;
    }
    const std::pair<const char*, std::string> entries[] = {
        {"location", data_name_}, {"offset", str(offset_)}, {"length", str(in.bytes.size)}};
    for (const auto& [key, value] : entries) {
      Message field(out, tensor::external);
      field.add_string(entry::key, key);
      field.add_string(entry::value, value);
    }
    out.add_enum(tensor::location, 1);
    // Each starts on a page, so that readers can map it.
    const std::string gap(-in.bytes.size % page, '\0');
    data_(host.data.get(), in.bytes.size);
    data_(gap.data(), gap.size());
    offset_ += in.bytes.size + gap.size();
  }

  // TensorRT requires input axes of one name to be equal.
  static void declare(Message out, const Tensor& in, bool names_axes) {
    out.add_string(info::name, in.name);
    Message any_type(out, info::type);
    Message of_tensor(any_type, type::tensor);
    of_tensor.add_int64(tensor_type::dtype, code_of(in.type.dtype));
    // The writer drops an empty nested message, which here means rank 0 or an unknown size.
    std::string axes;
    for (const Expr& size : in.type.shape) {
      std::string one;
      if (size.is_constant()) Message(one).add_int64(axis::size, size.value());
      if (!size.is_constant() && names_axes) Message(one).add_string(axis::name, str(size));
      Message(axes).add_message(shape::axis, one);
    }
    of_tensor.add_message(tensor_type::shape, axes);
  }

  Sink data_;
  std::string data_name_;
  size_t offset_ = 0;
};

std::string encode(const Graph& graph, Writer writer) {
  std::string bytes;
  Message out(bytes);
  out.add_int64(model::ir_version, ir_version);
  out.add_string(model::producer, "kilnrt");
  Message(out, model::operator_set).add_int64(set::version, operator_set);
  writer.write({out, model::graph}, graph, "main", true);
  return bytes;
}

// Names are unique across nested graphs, so one set serves them all.
void keep_needed(Graph& graph, std::set<Name>& needed) {
  for (const Tensor& output : graph.outputs) needed.insert(output.name);
  const auto is_needed = [&](const Name& name) { return needed.contains(name); };
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (std::ranges::none_of(node->outputs, is_needed)) continue;
    needed.insert(node->inputs.begin(), node->inputs.end());
    for (auto& [name, value] : node->attributes) {
      if (auto* nested = std::get_if<std::shared_ptr<Graph>>(&value)) keep_needed(**nested, needed);
    }
  }
  std::erase_if(graph.nodes, [&](const Node& node) { return std::ranges::none_of(node.outputs, is_needed); });
  std::erase_if(graph.initializers, [&](const Tensor& tensor) { return !is_needed(tensor.name); });
}

}  // namespace

int64_t code_of(DType type) {
  static const std::map<DType, int64_t> codes = {
      {DType::f32, 1},     {DType::u8, 2},      {DType::i8, 3},   {DType::i16, 5},  {DType::i32, 6},
      {DType::i64, 7},     {DType::boolean, 9}, {DType::f16, 10}, {DType::f64, 11}, {DType::bf16, 16},
      {DType::f8e4m3, 17}, {DType::f8e5m2, 19}, {DType::u16, 4},  {DType::u32, 12}, {DType::u64, 13}};
  return codes.at(type);
}

void prune(Graph& graph) {
  std::set<Name> needed;
  keep_needed(graph, needed);
}

std::vector<std::string> write_graph(const Graph& graph, const std::string& path, bool external) {
  size_t weights = 0;
  for (const Tensor& tensor : graph.initializers) weights += tensor.bytes.size;
  if (!external && weights < largest_message) {
    if (const std::string bytes = encode(graph, {nullptr, ""}); bytes.size() < largest_message) {
      write_file(path, bytes);
      return {path};
    }
  }
  // Beside the file itself, and not beside a link to it, or the file would keep its old weights.
  const std::filesystem::path data_path = follow_links(path) + ".data";
  AtomicFile file(path), data(data_path, path);
  const auto to_data = [&](const void* bytes, size_t size) { data.write(bytes, size); };
  const std::string bytes = encode(graph, {to_data, data_path.filename()});
  file.write(bytes.data(), bytes.size());
  file.sync();
  data.commit();
  file.publish();
  return {path, data_path};
}

std::vector<std::string> write_graph(const Graph& graph, OpenFiles files) {
  const std::string name = "a temporary file";
  const auto to_data = [&](const void* bytes, size_t size) { write_all(files.weights, bytes, size, name); };
  const std::string bytes = encode(graph, {to_data, str(files.weights)});
  write_all(files.graph, bytes.data(), bytes.size(), name);
  return {str("/proc/self/fd/", files.graph), str("/proc/self/fd/", files.weights)};
}

}  // namespace kilnrt::onnx
