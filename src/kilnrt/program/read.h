// The one reader of exported programs. It never reads a pickle. Anything damaged, foreign or beyond
// the limits of docs/pt2-files.md is a FormatError.
#pragma once

#include <string_view>

#include "kilnrt/base/byte_source.h"
#include "kilnrt/program/program.h"

#pragma GCC visibility push(default)
namespace kilnrt {

// A weight in the caller's memory, which need only live until the reader returns, unless it is borrowed.
struct HostWeight {
  std::string name;  // its key in the program's state dict or constants
  const void* data;  // its first element
  DType dtype;
  std::vector<int64_t> sizes, strides;                                  // in elements
  void (*download)(void* to, const void* from, size_t size) = nullptr;  // if `data` is not on the host
};

// Copies the weight's elements to the host, in row-major order.
void copy_densely(const HostWeight& weight, void* to);

// The weight's elements in row-major order, fetched when they are needed. Its memory belongs to `owner`, or
// else is borrowed from the caller.
Bytes bytes_in(const HostWeight& weight, std::shared_ptr<const void> owner = {});
// With no copy: their memory must live, unchanged, for as long as the result is used.
std::map<std::string, aten::Weight> borrow_weights(const std::vector<HostWeight>& weights);

// A file that torch.export.save wrote.
Program read_pt2(const std::string& path);
// The names of the programs in a package, with "model" first.
std::vector<std::string> programs_in_pt2(const std::string& path);
Program read_pt2(const std::string& path, const std::string& name);
// These programs, with the file left open so that a build can read their weights one at a time.
std::vector<Program> open_pt2(const std::string& path, const std::vector<std::string>& names);

// `json` is a serialized ExportedProgram, as models/model.json in such a file holds it. Weights may
// be left out for a program that only unsupported_nodes will see.
Program read_program(std::string_view json, const std::vector<HostWeight>& weights);

}  // namespace kilnrt
#pragma GCC visibility pop
