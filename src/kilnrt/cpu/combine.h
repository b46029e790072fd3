#pragma once

#include <cmath>

#include "kilnrt/network/functions.h"

namespace kilnrt::cpu {

// add, mul, min or max of two elements. NaN wins, and integers wrap around.
template <typename T>
T combine(Fn fn, T a, T b) {
  switch (fn) {
    case Fn::add:
      return static_cast<T>(a + b);
    case Fn::mul:
      return static_cast<T>(a * b);
    case Fn::min:
      return a < b || std::isnan(a) ? a : b;
    default:
      return a > b || std::isnan(a) ? a : b;
  }
}

}  // namespace kilnrt::cpu
