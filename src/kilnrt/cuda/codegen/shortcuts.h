// Patterns of nodes that take fewer instructions together than one by one. shortcuts.cuh has their code.
#pragma once

#include "kilnrt/kernel/kernel.h"

namespace kilnrt::cuda {

// Whether the node divides by 1 + exp(x). That divisor is inexact already, so the division need not round
// correctly, which would take a branch for each element.
bool is_sigmoid_division(const kernel::Kernel& kernel, const kernel::Node& node);

// The erf or tanh, if the node adds one to it, as GELU does. Its digits near zero are then lost anyway.
const kernel::Node* curve_added_to_one(const kernel::Kernel& kernel, const kernel::Node& node);

// Whether the node is a function with a shorter form, and its result is only ever rounded to a half type.
bool needs_few_digits(const kernel::Kernel& kernel, kernel::NodeId id);

// A float, over a divisor if there is one, that is clamped to the whole range of int8 or of float8 and then
// rounded to it.
struct Saturation {
  kernel::NodeId value, divisor = kernel::none;
  kernel::NodeId quotient;  // of the two
};

std::optional<Saturation> as_saturation(const kernel::Kernel& kernel, const kernel::Node& node);

// A sum, difference or product of two halves, rounded to their type. Going by float32 changes nothing.
struct HalfArithmetic {
  Fn fn;
  kernel::NodeId a, b;
};

std::optional<HalfArithmetic> as_half_arithmetic(const kernel::Kernel& kernel, const kernel::Node& node);

}  // namespace kilnrt::cuda
