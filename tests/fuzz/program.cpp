// The JSON of a .pt2 file: the graph, and the index of its weights.
#include "kilnrt/program/serialized.h"
#include "target.h"

void parse(std::string_view input) {
  if (input.starts_with("{\"config\"")) {
    kilnrt::aten::parse_payloads(input);
  } else {
    kilnrt::aten::parse_program(input);
  }
}
