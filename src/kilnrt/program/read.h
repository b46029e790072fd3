// The one reader of exported programs. It never reads a pickle. Anything damaged, foreign or beyond
// the limits of docs/pt2-files.md is a FormatError.
#pragma once

#include <string_view>

#include "kilnrt/program/program.h"

namespace kilnrt {

// A weight in the caller's memory, which need only live until the reader returns.
struct HostWeight {
  std::string name;  // its key in the program's state dict or constants
  const void* data;  // its first element
  DType dtype;
  std::vector<int64_t> sizes, strides;                                  // in elements
  void (*download)(void* to, const void* from, size_t size) = nullptr;  // if `data` is not on the host
};

// Copies the weight's elements to the host, in row-major order.
void copy_densely(const HostWeight& weight, void* to);

// A file that torch.export.save wrote.
Program read_pt2(const std::string& path);

// `json` is a serialized ExportedProgram, as models/model.json in such a file holds it. Weights may
// be left out for a program that only unsupported_nodes will see.
Program read_program(std::string_view json, const std::vector<HostWeight>& weights);

}  // namespace kilnrt
