// The entry points behind python/kilnrt/converters.py. They are no part of the public C interface.
//
// Data crosses as JSON: null, booleans, integers, strings and lists as themselves, {"real": its 64 bits},
// {"dtype": name}, and {"handle": index, ...} for a tensor or a symbolic size that stays on this side.

#include <bit>
#include <nlohmann/json.hpp>

#include "kilnrt/convert/builder_table.h"
#include "kilnrt/convert/registry.h"

namespace kilnrt {
namespace {

using Json = nlohmann::json;

DType dtype_named(const std::string& name) {
  for (int i = 0; i <= static_cast<int>(DType::f64); ++i) {
    if (name_of(static_cast<DType>(i)) == name) return static_cast<DType>(i);
  }
  fail("no network can hold the dtype ", name);
}

std::string to_text(const Json& json) { return json.dump(-1, ' ', true, Json::error_handler_t::replace); }

// The conversion of one node.
class Session {
 public:
  explicit Session(const Call& call) : call_(call) {}

  std::string arguments() {
    Json named = Json::object();
    for (size_t i = 0; i < call_.count(); ++i) named[call_.node().arguments[i].first] = encode(call_.at(i));
    return to_text({{"target", call_.node().target}, {"arguments", named}});
  }

  // Gives {"result": ...} or {"error": message}, valid until the next request.
  const char* answer(const char* function, const char* arguments) noexcept {
    try {
      reply_ = to_text({{"result", encode(perform(function, decode(Json::parse(arguments)).items))}});
    } catch (const std::exception& error) {
      reply_ = to_text({{"error", error.what()}});
    }
    return reply_.c_str();
  }

  Datum result() const {
    refuse_unless(result_.has_value(), refusal_);
    return *result_;
  }

 private:
  Datum perform(const std::string& function, const std::vector<Datum>& arguments) {
    if (function == "_finish") {
      result_ = arguments.at(0);
    } else if (function == "_refuse") {
      refusal_ = arguments.at(0).text;
    } else if (function == "_constant") {
      Type type{arguments.at(1).dtype, {}};
      for (const Datum& size : arguments.at(2).items) type.shape.push_back(size.integer);
      const auto* address = std::bit_cast<const void*>(arguments.at(0).integer.value());
      const size_t size = count_of(type.shape).value() * size_of(type.dtype);
      return constant(call_.network(), Bytes::copy_of(address, size), type);
    } else {
      return call_builder(call_.network(), function, arguments);
    }
    return {};
  }

  Json encode(const Datum& datum) {
    using Kind = Datum::Kind;
    if (datum.kind == Kind::none) return nullptr;
    if (datum.kind == Kind::string) return datum.text;
    if (datum.kind == Kind::dtype) return {{"dtype", name_of(datum.dtype)}};
    if (datum.kind == Kind::list) return encode_all(datum.items);
    refuse_unless(datum.kind != Kind::graph, "a Python converter cannot take a subgraph");
    if (const auto number = datum.is_number() ? datum.constant() : std::nullopt) {
      if (datum.kind == Kind::real) return {{"real", std::bit_cast<int64_t>(number->as_double())}};
      return datum.kind == Kind::boolean ? Json(number->as_int() != 0) : Json(number->as_int());
    }
    if (datum.kind == Kind::integer) return {{"handle", keep(datum)}, {"text", str(datum.integer)}};
    // A bool or a float that is known only at run time becomes a rank-0 tensor.
    const Value tensor =
        datum.kind == Kind::tensor ? datum.value : value_of(call_.network(), datum, datum.element_type());
    const Json shape = encode_all({tensor.shape().begin(), tensor.shape().end()});
    return {{"handle", keep(tensor)}, {"dtype", name_of(tensor.dtype())}, {"shape", shape}};
  }

  Json encode_all(const std::vector<Datum>& items) {
    Json list = Json::array();
    for (const Datum& item : items) list.push_back(encode(item));
    return list;
  }

  Datum decode(const Json& json) const {
    if (json.is_boolean()) return Datum::boolean(json.get<bool>() ? 1 : 0);
    if (json.is_number_integer()) return Expr(json.get<int64_t>());
    if (json.contains("real")) return Datum::real(std::bit_cast<double>(json["real"].get<int64_t>()));
    if (json.contains("handle")) return kept_.at(json["handle"].get<size_t>());
    Datum datum;
    if (json.contains("dtype")) {
      datum.kind = Datum::Kind::dtype;
      datum.dtype = dtype_named(json["dtype"].get<std::string>());
    } else if (json.is_string()) {
      datum.kind = Datum::Kind::string;
      datum.text = json.get<std::string>();
    } else if (json.is_array()) {
      datum.kind = Datum::Kind::list;
      for (const Json& item : json) datum.items.push_back(decode(item));
    }
    return datum;
  }

  size_t keep(const Datum& datum) {
    kept_.push_back(datum);
    return kept_.size() - 1;
  }

  const Call& call_;
  std::vector<Datum> kept_;
  std::optional<Datum> result_;
  std::string refusal_ = "its Python converter was interrupted";
  std::string reply_;
};

}  // namespace
}  // namespace kilnrt

#pragma GCC visibility push(default)
extern "C" {

// `convert` builds the node's layers through kilnrt_converter_request, and ends with "_finish" or "_refuse".
void kilnrt_converter_register(const char* name, void (*convert)(void* user, void* session, const char* node),
                               void* user) {
  kilnrt::register_converter({name, [convert, user](const kilnrt::Call& call) {
                                kilnrt::Session session(call);
                                convert(user, &session, session.arguments().c_str());
                                return session.result();
                              }});
}

const char* kilnrt_converter_request(void* session, const char* function, const char* arguments) {
  return static_cast<kilnrt::Session*>(session)->answer(function, arguments);
}
}
#pragma GCC visibility pop
