#include "kilnrt/program/serialized.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "kilnrt/base/error.h"
#include "kilnrt/program/axis_names.h"
#include "kilnrt/program/formula.h"
#include "kilnrt/program/limits.h"

namespace kilnrt::aten {
namespace {

using Json = nlohmann::json;
using Kind = Argument::Kind;

constexpr int schema_major = 8;
constexpr int strided_layout = 7;

const std::map<int64_t, DType> dtypes = {
    {1, DType::u8},   {2, DType::i8},      {3, DType::i16},     {4, DType::i32},      {5, DType::i64},
    {6, DType::f16},  {7, DType::f32},     {8, DType::f64},     {12, DType::boolean}, {13, DType::bf16},
    {28, DType::u16}, {29, DType::f8e4m3}, {30, DType::f8e5m2}, {34, DType::u32},     {35, DType::u64},
};

// By the type of their parts.
const std::map<int64_t, DType> complex_dtypes = {{10, DType::f32}, {11, DType::f64}};

using Names = std::map<int64_t, std::string>;
const Names other_dtypes = {
    {9, "complex32"},        {10, "complex64"},       {11, "complex128"},
    {31, "float8_e4m3fnuz"}, {32, "float8_e5m2fnuz"}, {33, "float8_e8m0fnu"},
};
const Names layouts = {{1, "sparse_coo"}, {2, "sparse_csr"}, {3, "sparse_csc"}, {4, "sparse_bsr"},
                       {5, "sparse_bsc"}, {6, "mkldnn"},     {7, "strided"}};
const Names memory_formats = {
    {1, "contiguous_format"}, {2, "channels_last"}, {3, "channels_last_3d"}, {4, "preserve_format"}};

// The members of PyTorch's Argument union that are lists, with the member that each item would be.
// An empty one means that the items are unions themselves.
const std::map<std::string, std::string> list_items = {
    {"as_tensors", "as_tensor"}, {"as_ints", "as_int"},
    {"as_floats", "as_float"},   {"as_strings", "as_string"},
    {"as_bools", "as_bool"},     {"as_sym_ints", ""},
    {"as_sym_bools", ""},        {"as_sym_floats", ""},
    {"as_optional_tensors", ""}, {"as_nested_tensors", "as_tensors"},
    {"as_int_lists", "as_ints"}, {"as_float_lists", "as_floats"},
};

const Json& list(const Json& json) {
  require<FormatError>(json.is_array(), "a list was expected, but there is a ", json.type_name());
  return json;
}

const Json::object_t& members(const Json& json) { return json.get_ref<const Json::object_t&>(); }
const std::string& text(const Json& json) { return json.get_ref<const std::string&>(); }

bool is_int64(const Json& json) {
  return json.is_number_integer() && !(json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX);
}

int64_t integer(const Json& json) {
  require<FormatError>(is_int64(json), "a 64-bit integer was expected");
  return json.get<int64_t>();
}

double real(const Json& json) {
  if (!json.is_string()) return json.get<double>();
  const std::map<std::string, double> named = {
      {"Infinity", HUGE_VAL}, {"-Infinity", -HUGE_VAL}, {"NaN", NAN}};
  const auto found = named.find(text(json));
  require<FormatError>(found != named.end(), "a number was expected, but there is a string");
  return found->second;
}

// Null where the member is missing.
const Json& optional(const Json& json, const char* key) {
  static const Json null;
  return json.contains(key) ? json.at(key) : null;
}

// PyTorch writes a union as an object with one member.
const Json::object_t::value_type& chosen(const Json& json) {
  require<FormatError>(members(json).size() == 1, "a union has ", json.size(), " members");
  return *members(json).begin();
}

std::string name_in(const Names& names, const Json& json) {
  const auto found = names.find(integer(json));
  return found == names.end() ? str("number ", integer(json)) : found->second;
}

std::vector<std::string> texts(const Json& json) {
  return json.is_null() ? std::vector<std::string>() : json.get<std::vector<std::string>>();
}

std::string_view line_at(std::string_view lines, size_t start) {
  lines.remove_prefix(std::min(lines.find_first_not_of(' ', start), lines.size()));
  return lines.substr(0, lines.find('\n'));
}

// The innermost frame of a Python traceback that is the model's own, as "file:line: code".
std::string source_of(std::string_view trace) {
  constexpr std::string_view opening = "File \"", middle = "\", line ";
  std::string source;
  bool have_own = false;
  for (size_t at = trace.find(opening); at != std::string_view::npos; at = trace.find(opening, at + 1)) {
    const std::string_view frame = line_at(trace, at);
    const size_t quote = frame.find(middle, opening.size());
    if (quote == std::string_view::npos) continue;
    const std::string_view file = frame.substr(opening.size(), quote - opening.size());
    const bool own = !file.starts_with("torch/") && !file.starts_with("<eval_with_key>") &&
                     file.find("-packages/torch/") == std::string_view::npos;
    if (have_own && !own) continue;
    have_own = own;
    const std::string_view after = frame.substr(quote + middle.size());
    const std::string_view code = line_at(trace, at + frame.size() + 1);
    source = str(file, ":", after.substr(0, after.find(',')));
    if (!code.empty() && !code.starts_with(opening)) source += str(": ", code);
  }
  return source;
}

// PyTorch lists the modules from the outermost in, as "key,path,class;key,path,class".
std::string module_of(std::string_view stack) {
  stack.remove_prefix(stack.rfind(';') + 1);
  const size_t start = stack.find(',') + 1;
  return std::string(stack.substr(start, stack.rfind(',') - start));
}

// A stride has Max(1, n) for a size n that may be 0. Without it, strides are plain products of sizes.
void assume_not_empty(Formula& stride) {
  for (Formula& operand : stride.operands) assume_not_empty(operand);
  if (stride.text != "Max" || stride.operands.size() != 2) return;
  const std::vector<Formula>& first = stride.operands[0].operands;
  if (stride.operands[0].text == "Integer" && first.size() == 1 && first[0].number == Scalar(1)) {
    stride = Formula(stride.operands[1]);
  }
}

// torchvision's nms claims to keep 2 boxes at least, only to spare tracing the cases of 0 and 1.
// This makes the assertions of that claim hold.
void admit_few_boxes(Graph& graph) {
  for (const Node& nms : graph.nodes) {
    if (nms.target != "torchvision.nms.default" || nms.results.empty()) continue;
    const auto kept = graph.values.find(nms.results[0].text);
    if (kept == graph.values.end() || kept->second.sizes.empty() || !kept->second.sizes[0]) continue;
    const std::string claim = str(" ", *kept->second.sizes[0], " >= 2 ");
    for (Node& node : graph.nodes) {
      if (node.target != "aten._assert_scalar.default" || node.arguments.size() != 2) continue;
      if (node.arguments[1].second.text.find(claim) == std::string::npos) continue;
      node.arguments[0].second = {.kind = Argument::Kind::boolean, .number = 1};
    }
  }
}

Meta as_pairs(Meta meta, DType part) {
  for (Meta::Size& stride : meta.strides) {
    if (stride) stride = 2 * *stride;
  }
  if (meta.offset) meta.offset = 2 * *meta.offset;
  meta.sizes.emplace_back(2);
  meta.strides.emplace_back(1);
  meta.dtype = part;
  meta.is_complex = true;
  return meta;
}

class GraphReader {
 public:
  GraphReader(const Json& ranges, const AxisNames& names) : ranges_(ranges), names_(names) {}

  Graph graph(const Json& json, int depth) {
    Graph result;
    for (const Json& input : list(json.at("inputs"))) result.inputs.push_back(argument(input, depth));
    for (const Json& output : list(json.at("outputs"))) result.outputs.push_back(argument(output, depth));
    nodes_ += list(json.at("nodes")).size();
    require<FormatError>(nodes_ <= limits::nodes, "there are more than ", limits::nodes, " nodes, the limit");
    for (const Json& item : json.at("nodes")) result.nodes.push_back(node(item, depth));

    for (const auto& [name, meta] : members(json.at("tensor_values"))) result.values[name] = tensor(meta);
    for (const auto& [name, value] : members(json.at("sym_int_values"))) {
      result.values[name] = {.kind = Meta::Kind::integer, .value = size(value)};
    }
    for (const auto& item : members(json.at("sym_bool_values"))) {
      result.values[item.first] = {.kind = Meta::Kind::boolean};
    }
    for (const auto& item : optional(json, "sym_float_values").items()) {
      result.values[item.key()] = {.kind = Meta::Kind::real};
    }
    admit_few_boxes(result);
    return result;
  }

 private:
  Expr symbol(const std::string& name) {
    if (const auto found = symbols_.find(name); found != symbols_.end()) return found->second;
    const bool from_inputs = name.starts_with("s");
    Range range;
    if (from_inputs) range.min = 0;
    const Json& stated = optional(ranges_, name.c_str());
    const auto bound = [&](const char* key, int64_t& end) {
      constexpr int64_t huge = int64_t{1} << 62;
      const Json& value = optional(stated, key);
      if (is_int64(value) && integer(value) < huge && integer(value) > -huge) end = integer(value);
    };
    bound("min_val", range.min);
    bound("max_val", range.max);
    // Tracing takes every size to be 2 or more, yet PyTorch runs the program on a size of 1.
    // One that depends on data may be 0 as well, unless the graph asserts otherwise.
    if (range.min == 2) range.min = from_inputs ? 1 : 0;
    require<FormatError>(range.min <= range.max, "the range of ", name, " is empty");
    return symbols_[name] = Expr::symbol(names_.in(name), range);
  }

  Meta::Size size(const Json& json, bool is_stride = false) {
    const auto& [tag, value] = chosen(json);
    if (tag == "as_int") return integer(value);
    const std::string& source = text(value.at("expr_str"));
    const auto [entry, is_new] = sizes_.try_emplace({source, is_stride});
    if (!is_new) return entry->second;
    if (auto formula = parse_formula(source)) {
      if (is_stride) assume_not_empty(*formula);
      entry->second = size_in(*formula, [this](const std::string& name) { return symbol(name); });
    }
    return entry->second;
  }

  Meta tensor(const Json& json) {
    Meta meta{.offset = size(json.at("storage_offset")), .device = text(json.at("device").at("type"))};
    const size_t rank = list(json.at("sizes")).size();
    require<FormatError>(rank <= limits::rank, "a tensor has rank ", rank, ", and the limit is ",
                         limits::rank);
    for (const Json& item : json.at("sizes")) {
      const Meta::Size read = size(item);
      require<FormatError>(!read || !read->is_constant() || read->value() >= 0, "a size is negative");
      meta.sizes.push_back(read);
    }
    for (const Json& item : list(json.at("strides"))) meta.strides.push_back(size(item, true));
    meta.strides.resize(rank);

    if (const auto found = dtypes.find(integer(json.at("dtype"))); found != dtypes.end()) {
      meta.dtype = found->second;
    } else if (const auto part = complex_dtypes.find(integer(json.at("dtype")));
               part != complex_dtypes.end()) {
      meta = as_pairs(std::move(meta), part->second);
    } else {
      meta.unsupported = "dtype " + name_in(other_dtypes, json.at("dtype"));
    }
    if (integer(json.at("layout")) != strided_layout) {
      meta.unsupported = "layout " + name_in(layouts, json.at("layout"));
    }
    return meta;
  }

  Argument argument(const Json& json, int depth) {
    const auto& [tag, value] = chosen(json);
    return argument(tag, value, depth);
  }

  Argument argument(const std::string& tag, const Json& value, int depth) {
    require<FormatError>(++depth <= limits::nesting, "the nesting is deeper than ", limits::nesting,
                         ", the limit");
    const auto worded = [](Kind kind, std::string words) { return Argument{kind, std::move(words)}; };
    if (const auto item_tag = list_items.find(tag); item_tag != list_items.end()) {
      Argument result{.kind = Kind::list};
      for (const Json& item : list(value)) result.items.push_back(argument(item_tag->second, item, depth));
      return result;
    }
    if (tag.empty() || tag.starts_with("as_sym_") || tag == "as_optional_tensor")
      return argument(value, depth);
    if (tag == "as_none") return {};
    if (tag == "as_tensor") return worded(Kind::name, text(value.at("name")));
    if (tag == "as_name") return worded(Kind::name, text(value));
    if (tag == "as_bool") return {.kind = Kind::boolean, .number = value.get<bool>() ? 1 : 0};
    if (tag == "as_float") return {.kind = Kind::real, .number = real(value)};
    if (tag == "as_int" && is_int64(value)) return {.kind = Kind::integer, .number = integer(value)};
    if (tag == "as_int") return worded(Kind::unsupported, "an integer beyond 64 bits");
    if (tag == "as_string" || tag == "as_operator") return worded(Kind::string, text(value));
    if (tag == "as_device") return worded(Kind::string, text(value.at("type")));
    if (tag == "as_layout") return worded(Kind::string, name_in(layouts, value));
    if (tag == "as_memory_format") return worded(Kind::string, name_in(memory_formats, value));
    if (tag == "as_complex") {
      const auto part = [&](const char* key) {
        return Argument{.kind = Kind::real, .number = real(value.at(key))};
      };
      return {.kind = Kind::list, .items = {part("real"), part("imag")}, .is_complex = true};
    }
    if (tag == "as_string_to_argument") return worded(Kind::string, "options");
    if (tag == "as_graph") {
      return {.kind = Kind::graph, .graph = std::make_shared<Graph>(graph(value.at("graph"), depth))};
    }
    if (tag != "as_scalar_type") return worded(Kind::unsupported, "an argument of kind " + tag);
    if (const auto part = complex_dtypes.find(integer(value)); part != complex_dtypes.end())
      return {.kind = Kind::dtype, .dtype = part->second, .is_complex = true};
    const auto found = dtypes.find(integer(value));
    if (found == dtypes.end()) return worded(Kind::unsupported, "dtype " + name_in(other_dtypes, value));
    return {.kind = Kind::dtype, .dtype = found->second};
  }

  Node node(const Json& json, int depth) {
    Node result{.target = text(json.at("target"))};
    constexpr std::string_view prefix = "torch.ops.";
    if (result.target.starts_with(prefix)) result.target.erase(0, prefix.size());
    for (const Json& input : list(json.at("inputs"))) {
      result.arguments.emplace_back(text(input.at("name")), argument(input.at("arg"), depth));
    }
    for (const Json& output : list(json.at("outputs"))) result.results.push_back(argument(output, depth));
    if (const Json& trace = optional(json.at("metadata"), "stack_trace"); trace.is_string()) {
      result.source = source_of(text(trace));
    }
    if (const Json& stack = optional(json.at("metadata"), "nn_module_stack"); stack.is_string()) {
      result.module = module_of(text(stack));
    }
    if (result.target == "aten._assert_scalar.default" && result.arguments.size() == 2) {
      Argument& message = result.arguments[1].second;
      if (message.kind == Kind::string) message.text = names_.in(message.text);
    }
    result.stays_float32 = json.at("metadata").contains("stays_float32");
    // Older versions name only the results.
    if (const Json& name = optional(json, "name"); name.is_string()) {
      result.name = text(name);
    } else if (!result.results.empty()) {
      const Argument& first = result.results[0];
      result.name = first.items.empty() ? first.text : first.items[0].text;
    }
    return result;
  }

  const Json& ranges_;
  const AxisNames& names_;
  std::map<std::string, Expr> symbols_;
  std::map<std::pair<std::string, bool>, Meta::Size> sizes_;
  size_t nodes_ = 0;
};

Input input_of(const Json& json, const Argument& argument) {
  const auto& [tag, spec] = chosen(json);
  if (tag == "user_input") return {argument.text};
  if (tag == "constant_input") return {text(spec.at("name"))};
  if (tag == "token") fail<UnsupportedError>("the program has side effects, such as printing");
  if (tag == "custom_obj") fail<UnsupportedError>("the program holds a TorchScript object");
  return {argument.text, text(spec.at(tag + "_name"))};
}

Output output_of(const Json& json) {
  const auto& [tag, spec] = chosen(json);
  if (tag == "user_output") return {};
  if (tag == "buffer_mutation") return {Output::Kind::weight_update, text(spec.at("buffer_name"))};
  if (tag == "parameter_mutation") return {Output::Kind::weight_update, text(spec.at("parameter_name"))};
  if (tag == "user_input_mutation") return {Output::Kind::input_update, text(spec.at("user_input_name"))};
  fail<UnsupportedError>("the program has an output of kind ", tag, ", which inference does not use");
}

// PyTorch's own files do not have the names of a user's Dims. KilnRT's Python package adds them.
AxisNames axis_names_of(const Json& json) {
  AxisNames names;
  for (const auto& given : optional(json, "axis_names").items())
    names.offer(given.key(), text(given.value()));
  const auto offer = [&](const Json& size, const std::string& name) {
    if (size.contains("as_expr")) names.offer_to_size(text(size.at("as_expr").at("expr_str")), name);
  };
  const Json& graph = json.at("graph_module").at("graph");
  for (const Json& input : list(graph.at("inputs"))) {
    if (input.contains("as_tensor")) {
      const std::string& name = text(input.at("as_tensor").at("name"));
      const Json& sizes = optional(optional(graph.at("tensor_values"), name.c_str()), "sizes");
      for (size_t axis = 0; axis < sizes.size(); ++axis) offer(sizes.at(axis), str(name, "_axis", axis));
    } else if (const Json& number = optional(optional(input, "as_sym_int"), "as_name"); number.is_string()) {
      offer(optional(graph.at("sym_int_values"), text(number).c_str()), text(number));
    }
  }
  return names;
}

Program program_of(const Json& json) {
  const int64_t major = integer(json.at("schema_version").at("major"));
  require<FormatError>(major == schema_major, "its schema has version ", major, ", and KilnRT reads version ",
                       schema_major, ", which PyTorch 2.9 and later write");
  const Json& module = json.at("graph_module");
  const AxisNames names = axis_names_of(json);
  Program program{.graph = GraphReader(json.at("range_constraints"), names).graph(module.at("graph"), 0)};

  const Json& inputs = list(module.at("signature").at("input_specs"));
  const Json& outputs = list(module.at("signature").at("output_specs"));
  require<FormatError>(
      inputs.size() == program.graph.inputs.size() && outputs.size() == program.graph.outputs.size(),
      "its signature does not fit its graph");
  for (size_t i = 0; i < inputs.size(); ++i)
    program.inputs.push_back(input_of(inputs[i], program.graph.inputs[i]));
  for (const Json& output : outputs) program.outputs.push_back(output_of(output));

  const Json& call = module.at("module_call_graph").at(0).at("signature");
  program.in_spec = text(call.at("in_spec"));
  program.out_spec = text(call.at("out_spec"));
  program.argument_names = texts(optional(call, "forward_arg_names"));
  program.torch_version = json.value("torch_version", "");
  program.input_layouts = json.value("input_layouts", "");
  program.assumptions = assumptions_of(texts(optional(json, "guards_code")), program);
  return program;
}

std::vector<Payload> payloads_of(const Json& json) {
  std::vector<Payload> payloads;
  for (const auto& [name, entry] : members(json.at("config"))) {
    Payload payload{
        .weight = {.name = name}, .file = text(entry.at("path_name")), .pickled = entry.at("use_pickle")};
    if (!payload.pickled) {
      const Json& meta = entry.at("tensor_meta");
      const bool is_complex = complex_dtypes.contains(integer(meta.at("dtype")));
      const auto& table = is_complex ? complex_dtypes : dtypes;
      const auto dtype = table.find(integer(meta.at("dtype")));
      if (dtype == table.end() || integer(meta.at("layout")) != strided_layout) continue;
      HostWeight& weight = payload.weight;
      weight.dtype = dtype->second;
      for (const Json& size : list(meta.at("sizes"))) weight.sizes.push_back(integer(size.at("as_int")));
      for (const Json& stride : list(meta.at("strides")))
        weight.strides.push_back(integer(stride.at("as_int")));
      payload.offset = integer(meta.at("storage_offset").at("as_int"));
      if (is_complex) {
        const auto twice = [](int64_t& count) {
          require<FormatError>(!__builtin_mul_overflow(count, 2, &count),
                               "a stride or an offset is too large");
        };
        std::ranges::for_each(weight.strides, twice);
        twice(payload.offset);
        weight.sizes.push_back(2);
        weight.strides.push_back(1);
      }
    }
    payloads.push_back(std::move(payload));
  }
  return payloads;
}

template <typename Result>
Result parse(std::string_view json, const char* what, Result (*read)(const Json&)) {
  try {
    require<FormatError>(json.size() <= limits::json_bytes, "it is larger than ", limits::json_bytes >> 20,
                         " MiB, the limit");
    return read(Json::parse(json));
  } catch (const UnsupportedError&) {
    throw;
  } catch (const Json::parse_error& error) {
    // Its own message quotes the input, which may be any bytes.
    fail<FormatError>("cannot read ", what, ": the JSON is broken at byte ", error.byte);
  } catch (const Json::exception& error) {
    fail<FormatError>("cannot read ", what, ": ", error.what());
  } catch (const Error& error) {
    fail<FormatError>("cannot read ", what, ": ", error.what());
  }
}

}  // namespace

Program parse_program(std::string_view json) { return parse(json, "the exported graph", program_of); }

std::vector<Payload> parse_payloads(std::string_view json) {
  return parse(json, "the index of weights", payloads_of);
}

}  // namespace kilnrt::aten
