// Foreign work. The Python package knows the operators' schemas, and writes their nodes as `kilnrt.foreign`
// (python/kilnrt/pytorch/foreign/).
#include <algorithm>
#include <charconv>

#include "kilnrt/convert/common.h"
#include "kilnrt/convert/scope.h"

namespace kilnrt {
namespace {

using Argument = op::Call::Argument;
using Data = std::vector<Datum>;

size_t position_in(const Data& tensors, const Datum& wanted) {
  return std::ranges::find(tensors, wanted.tensor, &Datum::tensor) - tensors.begin();
}

std::string from_hex(std::string_view digits) {
  std::string bytes(digits.size() / 2, 0);
  for (size_t i = 0; i < bytes.size(); ++i) {
    uint8_t byte = 0;
    std::from_chars(&digits[2 * i], &digits[2 * i] + 2, byte, 16);
    bytes[i] = static_cast<char>(byte);
  }
  return bytes;
}

Type recorded_type(const Call& c, const aten::Meta& meta) {
  refuse_unless(meta.kind == aten::Meta::Kind::tensor, "its function can give only tensors");
  Type type{meta.dtype};
  for (const aten::Meta::Size& recorded : meta.sizes) {
    const std::optional<Expr> size = c.scope().known(recorded);
    if (!size) refuse("the size of its result does not follow from the sizes of its arguments");
    type.shape.push_back(*size);
  }
  return type;
}

// `changed` are the tensors among its arguments that it writes to. `filled` are those of which it also reads
// nothing that was there, so that they are outputs.
class Foreign {
 public:
  explicit Foreign(const Call& c)
      : c_(c), changed_(c["changed"].items), filled_(c["filled"].items), call_{c.text("name")} {
    for (const Datum& argument : c["arguments"].items) add_inputs(argument);
    for (const Datum& argument : c["arguments"].items) add_argument(argument);
    for (const Datum& tensor : filled_) call_.outputs.push_back(tensor.value.type());
    while (const aten::Meta* meta = c.recorded_result(call_.outputs.size() - filled_.size()))
      call_.outputs.push_back(recorded_type(c, *meta));
    refuse_unless(call_.outputs.size() - filled_.size() == c.integer("result_count"),
                  "the types of its results are not known");
    if (c.has("cubin")) add_kernel();
  }

  Datum convert() const {
    Values values;
    for (const Datum& input : inputs_) values.push_back(input.value);
    const Value layer = c_.network().add(call_, values, {});
    int index = 0;
    const auto next = [&](const Type& type) { return c_.network().add(op::Result{index++}, {layer}, type); };
    const auto write = [&](const Datum& to) {
      c_.scope().memory().write({}, c_, *to.tensor, next(to.value.type()));
    };
    std::ranges::for_each(filled_, write);
    Values results;
    while (index < call_.outputs.size()) results.push_back(next(call_.outputs[index]));
    for (const int input : call_.changed) write(inputs_[input]);
    return results;
  }

 private:
  void add_inputs(const Datum& datum) {
    for (const Datum& item : datum.items) add_inputs(item);
    if (datum.kind != Datum::Kind::tensor) return;
    refuse_unless(datum.tensor != nullptr, "a tensor has no memory");
    // It gets a copy of what it changes, so it would not see its own writes through another view.
    for (const Datum& other : changed_) {
      refuse_unless(other.tensor != nullptr &&
                        (other.tensor == datum.tensor || &other.tensor->owner() != &datum.tensor->owner()),
                    "it changes a tensor that shares memory with another of its arguments");
    }
    if (position_in(filled_, datum) < filled_.size() || position_in(inputs_, datum) < inputs_.size()) return;
    if (position_in(changed_, datum) < changed_.size())
      call_.changed.push_back(static_cast<int>(inputs_.size()));
    inputs_.push_back(datum);
  }

  Argument argument_of(const Datum& datum) const {
    using enum Argument::Kind;
    switch (datum.kind) {
      case Datum::Kind::none:
        return {};
      case Datum::Kind::tensor:
        // One that is no input is among the first outputs, which follow the inputs.
        if (const size_t input = position_in(inputs_, datum); input < inputs_.size())
          return {.kind = tensor, .tensor = static_cast<int>(input)};
        return {.kind = tensor, .tensor = static_cast<int>(inputs_.size() + position_in(filled_, datum))};
      case Datum::Kind::boolean:
        return {boolean, datum.integer};
      case Datum::Kind::integer:
        return {integer, datum.integer};
      case Datum::Kind::real:
        refuse_unless(!datum.value, "it takes a float that is known only at run time");
        return {.kind = real, .real = datum.number};
      case Datum::Kind::string:
        return {.kind = text, .text = datum.text};
      case Datum::Kind::dtype:
        return {dtype, static_cast<int64_t>(datum.dtype)};
      case Datum::Kind::list:
        return {list, std::ssize(datum.items)};
      default:
        refuse("it takes a graph");
    }
  }

  void add_argument(const Datum& datum) {
    call_.arguments.push_back(argument_of(datum));
    for (const Datum& item : datum.items) add_argument(item);
  }

  void add_kernel() {
    const auto number = [&](Call::Name name) { return static_cast<int>(c_.integer(name)); };
    call_.kernel = {from_hex(c_["cubin"].text), number("architecture"), c_.sizes("grid"), number("threads"),
                    number("shared_bytes")};
    const Shape offsets = c_.sizes("offsets");  // in bytes
    for (size_t i = 0; i < call_.arguments.size(); ++i) {
      Argument& argument = call_.arguments[i];
      if (argument.kind == Argument::Kind::boolean) argument.kind = Argument::Kind::integer;
      if (argument.kind == Argument::Kind::tensor) argument.integer = offsets.at(i);
    }
    for (const Expr& size : c_.sizes("int32")) {
      c_.network().guard(min(less(size, int64_t{INT32_MAX} + 1), less(int64_t{INT32_MIN} - 1, size)),
                         str("the kernel ", call_.name, " was compiled for a 32-bit ", size));
    }
  }

  const Call& c_;
  const Data &changed_, &filled_;
  Data inputs_;
  op::Call call_;
};

Datum foreign_call(const Call& c) {
  try {
    if (c.has("refusal")) refuse(c.text("refusal"));
    // The graph does not show how autocast changes the arguments.
    refuse_unless(!c.scope().autocast, "it is called under autocast");
    return Foreign(c).convert();
  } catch (const UnsupportedError& error) {
    refuse(c.text("name"), ": ", error.what());
  }
}

Datum recorded_size(const Call& c) {
  const aten::Meta* meta = c.recorded_result();
  const std::optional<Expr> size = meta != nullptr ? c.scope().known(meta->value) : std::nullopt;
  if (!size) refuse("a stride or an offset does not follow from the sizes");
  return *size;
}

// A collective's function has made the stream wait already.
Value waited(Value result) {
  Value x = result;
  while (x.as<op::Slice>()) x = x->inputs[0];  // which only restates its sizes
  refuse_unless(x.as<op::Result>() && x->inputs[0].as<op::Call>(), "its collective runs in PyTorch");
  return result;
}

Datum wait_tensor(const Call& c) { return waited(c.self()); }

Datum wait_tensors(const Call& c) {
  Values results = c.tensors("tensors");
  std::ranges::for_each(results, waited);
  return results;
}

}  // namespace

Rows calls_converters() {
  return {{"kilnrt::foreign", foreign_call},
          {"kilnrt::recorded_size", recorded_size},
          {"_c10d_functional::wait_tensor", wait_tensor, always},
          {"_c10d_functional::wait_tensors", wait_tensors}};
}

}  // namespace kilnrt
