#include "kilnrt/cuda/codegen/source.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace kilnrt::cuda {
namespace {

// The margin is for threads past the end, which work out an index before they stop.
constexpr int64_t narrow_limit = (int64_t{1} << 31) - (1 << 20);

Expr absolute(const Expr& e) { return e.range().min >= 0 ? e : max(e, -e); }

}  // namespace

std::string_view device_file(std::string_view name) {
  static const std::map<std::string_view, std::string_view> files = {
#include "device_files.inc"
  };
  return files.at(name);
}

std::string prelude_for(std::string_view machine) {
  return str(device_file(machine), device_file("prelude"), device_file("shortcuts"));
}

const char* stored_type(DType dtype) {
  static const std::map<DType, const char*> types = {{DType::boolean, "bool"},
                                                     {DType::u8, "unsigned char"},
                                                     {DType::i8, "signed char"},
                                                     {DType::i16, "short"},
                                                     {DType::i32, "int"},
                                                     {DType::i64, "i64"},
                                                     {DType::f16, "f16"},
                                                     {DType::bf16, "bf16"},
                                                     {DType::f32, "float"},
                                                     {DType::f64, "double"},
                                                     {DType::f8e4m3, "e4m3"},
                                                     {DType::f8e5m2, "e5m2"},
                                                     {DType::u16, "unsigned short"},
                                                     {DType::u32, "unsigned"}};
  return types.at(dtype);
}

const char* held_type(DType dtype) { return stored_type(arithmetic_type(dtype)); }

std::string literal_text(const Scalar& value, DType dtype) {
  if (dtype == DType::f64)
    return str("bit_cast<double>(", std::bit_cast<uint64_t>(value.as_double()), "ULL)");
  if (is_float(dtype)) {
    const auto single = static_cast<float>(value.as_double());
    return std::isfinite(single) ? str("(", std::hexfloat, single, "f)")
                                 : str("bit_cast<float>(", std::bit_cast<uint32_t>(single), "U)");
  }
  return str("(", held_type(dtype), ")", static_cast<uint64_t>(value.as_int()), "ULL");
}

std::string Source::buffer(kernel::BufferId id, DType dtype) {
  if (is_shared(id)) return str("((", stored_type(dtype), "*)", shared_.at(id), ")");
  const auto position = std::ranges::find(buffers_, std::pair(id, dtype)) - buffers_.begin();
  if (position == std::ssize(buffers_)) buffers_.emplace_back(id, dtype);
  return str("p.b", position);
}

std::string Source::parameter(const Expr& value) {
  numbers_.push_back(value);
  return str("p.n", numbers_.size() - 1);
}

const std::string& Source::name(const Expr& variable) {
  const auto [entry, is_new] = names_.try_emplace(variable);
  if (is_new) entry->second = variable.is_variable() ? str("x", names_.size()) : "(I)" + parameter(variable);
  return entry->second;
}

void Source::reaches(const Expr& magnitude) {
  if (magnitude.range().max >= narrow_limit) magnitudes_.insert(magnitude);
}

bool Source::assume(const Expr& condition) {
  if (!setting_.may_assume(condition)) return false;
  if (condition != 1) conditions_.push_back(condition);
  return true;
}

// Bounds the expression and all its parts, in terms of the sizes alone.
Expr Source::magnitude(const Expr& e) {
  Expr size = absolute(e.offset());
  if (e.is_symbol()) {
    size = absolute(e.is_variable() ? e.extent() : e);
  } else if (e.kind() == Expr::Kind::sum) {
    for (const auto& [times, factor] : e.terms()) size = size + absolute(times) * magnitude(factor);
  } else if (e.kind() == Expr::Kind::product) {
    size = 1;
    for (const Expr& factor : e.operands()) size = size * magnitude(factor);
  } else if (!e.is_constant()) {
    const Expr a = magnitude(e.operands()[0]);
    const Expr b = magnitude(e.operands()[1]);
    const bool fixed_divisor = std::ranges::none_of(symbols_of(e.operands()[1]), &Expr::is_variable);
    if (e.kind() == Expr::Kind::floordiv) {
      size = fixed_divisor ? floordiv(a, max(1, absolute(e.operands()[1]))) + 1 : a;
    } else {
      size = e.kind() == Expr::Kind::mod ? b : max(a, b);
    }
  }
  reaches(size);
  return size;
}

// Each call with new sizes checks the conditions, so those that others imply are left out.
bool Source::assume_narrow_indices() {
  Shape largest;
  for (const Expr& size : magnitudes_) {
    if (std::ranges::any_of(largest, [&](const Expr& other) { return provably_at_most(size, other); }))
      continue;
    std::erase_if(largest, [&](const Expr& other) { return provably_at_most(other, size); });
    largest.push_back(size);
  }
  Expr widest = 0;
  for (const Expr& size : largest) widest = max(widest, size);
  return assume(less(widest, narrow_limit));
}

std::string Source::division(const Expr& e) {
  const std::string a = text_of(e.operands()[0]);
  const std::string b = text_of(e.operands()[1]);
  const bool is_mod = e.kind() == Expr::Kind::mod;
  if (e.operands()[0].range().min >= 0 && e.operands()[1].range().min >= 1) {
    const Expr& divisor = e.operands()[1];
    if (divisor.is_constant() || std::ranges::any_of(symbols_of(divisor), &Expr::is_variable))
      return str("(I)((U)", a, is_mod ? " % " : " / ", "(U)", b, ")");
    const Expr inverse = floordiv((int64_t{1} << 62) - 1, divisor) + 1;
    const auto [entry, is_new] = names_.try_emplace(inverse);
    if (is_new) entry->second = parameter(inverse);
    return str("(I)", is_mod ? "remainder_by" : "quotient_by", "((U)", a, ", (U)", b, ", ", entry->second,
               ")");
  }
  return str(is_mod ? "floor_mod" : "floor_div", "((I)", a, ", (I)", b, ")");
}

std::string Source::text_of(const Expr& e) {
  std::vector<std::string> parts;
  switch (e.kind()) {
    case Expr::Kind::constant:
      return e.value() < 0 ? str("(I)(", e.value() + 1, " - 1)") : str(e.value());
    case Expr::Kind::symbol:
      return name(e);
    case Expr::Kind::sum:
      for (const auto& [times, factor] : e.terms()) {
        parts.push_back(times == 1 ? text_of(factor) : str(times, " * ", text_of(factor)));
      }
      if (e.offset() != 0) parts.push_back(text_of(e.offset()));
      return "(" + join(parts, " + ") + ")";
    case Expr::Kind::floordiv:
    case Expr::Kind::mod:
      return division(e);
    default:
      for (const Expr& operand : e.operands()) parts.push_back(text_of(operand));
      if (e.kind() == Expr::Kind::product) return "(" + join(parts, " * ") + ")";
      return str(e.kind() == Expr::Kind::min ? "fn_min<I>(" : "fn_max<I>(", join(parts), ")");
  }
}

std::string Source::index(const Expr& e) {
  try {
    magnitude(e);
  } catch (const Error&) {
    reaches(narrow_limit);  // the bound overflowed
  }
  return text_of(e);
}

Launch Source::finish(std::string entry, const Expr& blocks, int threads, std::vector<TensorMap> maps,
                      std::string_view headers) {
  reaches(blocks * threads);
  const bool narrow = assume_narrow_indices();
  std::string head(headers);
  head += narrow ? "using I = int;\nusing U = unsigned;\n" : "using I = i64;\nusing U = u64;\n";
  head += "struct Params {\n";
  Launch launch{std::move(entry), {}, blocks, threads, 0, std::move(maps), {}, numbers_, conditions_};
  launch.fills_gpu = setting_(blocks) * threads > 1024 * int64_t{setting_.gpu.sms};
  for (size_t i = 0; i < launch.maps.size(); ++i) head += str("TensorMap map", i, ";\n");
  for (const auto& [id, dtype] : buffers_) {
    head += str(stored_type(dtype), "* b", launch.buffers.size(), ";\n");
    launch.buffers.push_back(id);
  }
  for (size_t i = 0; i < numbers_.size(); ++i) head += str("i64 n", i, ";\n");
  head += "i64 backwards;\n";
  launch.source = head + "};\n" + text_;
  return launch;
}

}  // namespace kilnrt::cuda
