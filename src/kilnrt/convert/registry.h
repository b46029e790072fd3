// The table of converters.
//
// A converter gives the node's result: a value, a list of values for a tuple or a list, a number, or
// nothing. Its dtype and shape are then checked against what tracing recorded. Three kinds of operator
// need no row of their own: `relu_` and `__iand__` write the result of `relu` and `__and__` to their
// first argument, an overload with `out=` writes it there, and `view_copy` is `view` without the aliasing.
#pragma once

#include "kilnrt/convert/call.h"

#pragma GCC visibility push(default)
namespace kilnrt {

using Converter = std::function<Datum(const Call&)>;

struct Row {
  // Separated by spaces. "max" stands for every overload of aten.max, and "max.dim" for one, which then
  // comes first. Other namespaces are spelled out: "prims::broadcast_in_dim", "_operator::mul".
  std::string operators;
  Converter convert;
  // Whether the results share the first argument's memory. Writes to them then reach the argument.
  bool (*is_view)(const Call&) = nullptr;
  // Whether the first argument stands for all the memory that it is a view of, as a flat tensor.
  bool sees_storage = false;
};

using Rows = std::vector<Row>;

inline bool always(const Call&) { return true; }

// Adds a converter, or replaces a built-in one.
void register_converter(Row row);

struct Match {
  std::shared_ptr<const Row> row;  // null if there is none
  bool in_place = false;
  bool copies = false;
};

Match find_converter(const std::string& target);

}  // namespace kilnrt
#pragma GCC visibility pop
