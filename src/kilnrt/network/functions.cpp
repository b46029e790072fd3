#include "kilnrt/network/functions.h"

namespace kilnrt {
namespace {

struct Facts {
  std::string_view name;
  int operands;
  Domain domain;
};

constexpr Facts facts[] = {
#define KILNRT_ROW(name, operands, domain) {#name, operands, Domain::domain},
    KILNRT_FUNCTIONS(KILNRT_ROW)
#undef KILNRT_ROW
};

}  // namespace

std::string_view name_of(Fn fn) { return facts[static_cast<int>(fn)].name; }
int operand_count(Fn fn) { return facts[static_cast<int>(fn)].operands; }

bool accepts(Fn fn, DType type) {
  switch (facts[static_cast<int>(fn)].domain) {
    case Domain::floats:
      return is_float(type);
    case Domain::numbers:
      return type != DType::boolean;
    case Domain::integers:
      return is_integer(type);
    case Domain::bits:
      return !is_float(type);
    default:
      return true;
  }
}

Scalar identity_of(Fn fn, DType type) {
  if (fn == Fn::min) return Scalar::highest(type);
  if (fn == Fn::max) return Scalar::lowest(type);
  return Scalar(fn == Fn::mul ? 1 : 0).to(type);
}

}  // namespace kilnrt
