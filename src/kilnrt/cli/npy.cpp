#include "kilnrt/cli/npy.h"

#include <algorithm>
#include <charconv>
#include <cstring>

#include "kilnrt/base/disk.h"
#include "kilnrt/base/error.h"
#include "kilnrt/program/archive.h"

namespace kilnrt::cli {
namespace {

constexpr std::string_view magic = "\x93NUMPY";
constexpr size_t most_axes = 64;

struct Code {
  std::string_view text;
  DType dtype;
};
constexpr Code codes[] = {{"b1", DType::boolean}, {"u1", DType::u8},  {"i1", DType::i8},  {"i2", DType::i16},
                          {"i4", DType::i32},     {"i8", DType::i64}, {"f2", DType::f16}, {"f4", DType::f32},
                          {"f8", DType::f64},     {"u2", DType::u16}, {"u4", DType::u32}};

struct Header {
  DType dtype;
  bool is_big_endian, is_column_major;
  std::vector<int64_t> shape;
};

std::string_view without_spaces(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(' '), text.size()));
}

// The header is a Python dict with three keys. This gives the text from one's value on.
std::string_view value_of(std::string_view header, std::string_view key) {
  const size_t colon = header.find(':', header.find(key));
  require<FormatError>(colon != std::string_view::npos, "its header has no ", key);
  return without_spaces(header.substr(colon + 1));
}

std::vector<int64_t> parse_shape(std::string_view text) {
  require<FormatError>(text.starts_with('('), "its shape is not a tuple");
  std::vector<int64_t> shape;
  for (text = without_spaces(text.substr(1)); !text.starts_with(')');) {
    int64_t size = 0;
    const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), size);
    require<FormatError>(error == std::errc() && size >= 0, "its shape is not a tuple of sizes");
    require<FormatError>(shape.size() < most_axes, "it has more than ", most_axes, " axes");
    shape.push_back(size);
    text = without_spaces(text.substr(stop - text.data()));
    if (text.starts_with(',')) text = without_spaces(text.substr(1));
  }
  return shape;
}

Header parse_header(std::string_view text) {
  std::string_view descr = value_of(text, "descr");
  require<FormatError>(descr.starts_with('\'') || descr.starts_with('"'), "it holds records, not numbers");
  descr = descr.substr(1, descr.find(descr[0], 1) - 1);
  const bool has_order = descr.find_first_of("<>|=") == 0;
  const Code* code = std::ranges::find(codes, descr.substr(has_order ? 1 : 0), &Code::text);
  require<FormatError>(code != std::end(codes), "it holds NumPy's type '", descr.substr(0, 16),
                       "', and a model takes only bool, uint8, signed integers and floats");
  const std::string_view order = value_of(text, "fortran_order");
  require<FormatError>(order.starts_with("True") || order.starts_with("False"), "its order is not stated");
  return {code->dtype, descr.starts_with('>'), order.starts_with("True"),
          parse_shape(value_of(text, "shape"))};
}

void copy_column_major(const char* from, const HostTensor& to) {
  const size_t size = size_of(to.dtype);
  std::vector<size_t> strides(to.shape.size(), size);
  for (size_t axis = to.shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * to.shape[axis];
  std::vector<int64_t> index(to.shape.size());
  size_t offset = 0;
  for (const char* end = from + to.bytes(); from < end; from += size) {
    std::memcpy(static_cast<char*>(to.data.get()) + offset, from, size);
    for (size_t axis = 0; axis < index.size(); ++axis) {
      offset += strides[axis];
      if (++index[axis] < to.shape[axis]) break;
      offset -= strides[axis] * to.shape[axis];
      index[axis] = 0;
    }
  }
}

// Takes the header off the front of the file.
std::string_view take_header(std::string_view& file) {
  require<FormatError>(!file.starts_with("PK"),
                       "it is a zip archive, such as .npz or .pt: save one array with numpy.save");
  require<FormatError>(file.starts_with(magic), "it is not a .npy file: save an array with numpy.save");
  file.remove_prefix(magic.size());
  require<FormatError>(file.size() >= 6, "it is cut short");
  require<FormatError>(file[0] >= 1 && file[0] <= 3, "it has the unknown version ", int{file[0]});
  uint32_t length = 0;
  const size_t length_size = file[0] == 1 ? 2 : 4;
  std::memcpy(&length, file.data() + 2, length_size);
  file.remove_prefix(2 + length_size);
  require<FormatError>(length <= file.size(), "it is cut short");
  const std::string_view header = file.substr(0, length);
  file.remove_prefix(length);
  return header;
}

}  // namespace

HostTensor parse_npy(std::string_view file) {
  const Header header = parse_header(take_header(file));
  const size_t size = size_of(header.dtype);
  size_t expected = std::ranges::count(header.shape, 0) > 0 ? 0 : size;
  for (const int64_t extent : header.shape) {
    require<FormatError>(!__builtin_mul_overflow(expected, extent, &expected), "its shape is too large");
  }
  require<FormatError>(expected == file.size(), "it has ", file.size(),
                       " bytes of data, and its shape needs ", expected);

  HostTensor tensor = HostTensor::empty(header.dtype, header.shape);
  const std::span<char> bytes = tensor.elements<char>();
  if (header.is_column_major) {
    copy_column_major(file.data(), tensor);
  } else {
    std::ranges::copy(file, bytes.begin());
  }
  for (size_t at = 0; header.is_big_endian && at < bytes.size(); at += size) {
    std::ranges::reverse(bytes.subspan(at, size));
  }
  if (header.dtype == DType::boolean) {
    for (char& byte : bytes) byte = static_cast<char>(byte != 0);
  }
  return tensor;
}

HostTensor read_npy(const std::string& path) {
  const Bytes file = map_file(path);
  try {
    return parse_npy({static_cast<const char*>(file.data.get()), file.size});
  } catch (const FormatError& error) {
    fail<FormatError>(path, ": ", error.what());
  }
}

std::map<std::string, HostTensor> read_npz(const std::string& path) {
  static_cast<void>(map_file(path));  // says why, if it cannot be read
  std::string place = path;
  try {
    const std::shared_ptr<const Archive> archive = Archive::open(path);
    require<FormatError>(archive != nullptr, "it is cut short, or is not an archive from numpy.savez");
    std::map<std::string, HostTensor> arrays;
    for (const auto& [entry, position] : archive->entries()) {
      constexpr std::string_view ending = ".npy";
      place = path + entry;
      require<FormatError>(entry.ends_with(ending), "an archive from numpy.savez has only .npy files");
      const Bytes bytes = archive->read(entry);
      arrays[entry.substr(1, entry.size() - 1 - ending.size())] =
          parse_npy({static_cast<const char*>(bytes.data.get()), bytes.size});
    }
    return arrays;
  } catch (const FormatError& error) {
    fail<FormatError>(place, ": ", error.what());
  }
}

void write_npy(const std::string& path, const HostTensor& tensor) {
  if (tensor.dtype == DType::bf16 || is_float8(tensor.dtype))
    return write_npy(path, converted(tensor, DType::f32));
  std::string header =
      str("{'descr': '", size_of(tensor.dtype) == 1 ? '|' : '<',
          std::ranges::find(codes, tensor.dtype, &Code::dtype)->text, "', 'fortran_order': False, 'shape': (",
          join(tensor.shape), tensor.shape.size() == 1 ? "," : "", "), }");
  // The data starts at a multiple of 64 bytes, after the version, the length and a line end.
  header.append(63 - (magic.size() + 4 + header.size()) % 64, ' ');
  header += '\n';
  const std::string start =
      str(magic, '\1', '\0', static_cast<char>(header.size()), static_cast<char>(header.size() >> 8), header);
  AtomicFile file(path);
  file.write(start.data(), start.size());
  file.write(tensor.data.get(), tensor.bytes());
  file.commit();
}

HostTensor converted(const HostTensor& tensor, DType dtype) {
  HostTensor result = HostTensor::empty(dtype, tensor.shape);
  const std::span<char> from = tensor.elements<char>();
  char* to = result.elements<char>().data();
  for (size_t at = 0; at < from.size(); at += size_of(tensor.dtype), to += size_of(dtype)) {
    Scalar::read(tensor.dtype, &from[at]).to(dtype).write(dtype, to);
  }
  return result;
}

}  // namespace kilnrt::cli
