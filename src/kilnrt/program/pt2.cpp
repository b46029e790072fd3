// The .pt2 archive, and the files that get mistaken for one.
#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <set>

#include "kilnrt/base/error.h"
#include "kilnrt/program/archive.h"
#include "kilnrt/program/limits.h"
#include "kilnrt/program/serialized.h"

namespace kilnrt {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view how_to_export =
    "KilnRT reads what torch.export.save(torch.export.export(model, inputs), \"model.pt2\") writes in "
    "PyTorch 2.9 "
    "or later";

[[noreturn]] void foreign(std::string_view what) { fail<FormatError>("it is ", what, ". ", how_to_export); }

// What a file that libzip cannot open is, going by its first bytes.
[[noreturn]] void explain_non_archive(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  require(file.is_open(), "cannot open ", path, ": ", std::strerror(errno));
  std::array<char, 64> buffer{};
  file.read(buffer.data(), buffer.size());
  require(!file.bad(), "cannot read ", path, ": ", std::strerror(errno));
  const std::string_view head(buffer.data(), file.gcount());

  if (head.empty()) foreign("empty");
  if (head.starts_with("PK")) fail<FormatError>("the archive is cut short or damaged; copy or save it again");
  if (head.starts_with("version https://git-lfs"))
    foreign("a Git LFS pointer, whose file git lfs pull fetches");
  if (head.starts_with("\x93NUMPY")) foreign("a NumPy array");
  if (head.starts_with("GGUF")) foreign("a GGUF file");
  if (head.size() > 10 && head.substr(8, 2) == "{\"")
    foreign("a safetensors file, which has weights but no graph");
  if (head.starts_with("\x80")) foreign("a pickle, such as a state dict from an old torch.save");
  // An ONNX model starts with its small version number, as protobuf field 1, and goes on with another field.
  if (head.size() > 2 && head[0] == 8 && head[1] > 0 && head[1] < 32 &&
      "\x12\x1a\x22\x28\x32\x3a\x42"sv.find(head[2]) != std::string_view::npos) {
    foreign("an ONNX model");
  }
  foreign("not a zip archive");
}

std::shared_ptr<const Archive> open_archive(const std::string& path) {
  std::shared_ptr<const Archive> archive = Archive::open(path);
  if (!archive) explain_non_archive(path);
  return archive;
}

template <typename Work>
auto naming(const std::string& path, const Work& work) {
  try {
    return work();
  } catch (const FormatError& error) {
    fail<FormatError>(path, ": ", error.what());
  }
}

class EntrySource final : public ByteSource {
 public:
  EntrySource(std::shared_ptr<const Archive> archive, std::string path, std::string entry)
      : archive_(std::move(archive)), path_(std::move(path)), entry_(std::move(entry)) {}
  Bytes fetch() const override {
    return naming(path_, [&] { return archive_->read(entry_); });
  }

 private:
  std::shared_ptr<const Archive> archive_;
  std::string path_, entry_;
};

[[noreturn]] void explain_other_archive(const Archive& archive) {
  if (archive.folder_of("/constants.pkl")) foreign("a TorchScript file");
  if (archive.folder_of("/data.pkl"))
    foreign("a state dict or another pickle from torch.save, with no graph");
  if (archive.folder_of("/serialized_exported_program.json")) foreign("an export from PyTorch 2.7 or older");
  if (archive.folder_of(".pt2"))
    foreign("a zip archive with a .pt2 file inside, which must be unpacked first");
  if (archive.folder_of(".npy")) foreign("an archive of NumPy arrays");
  foreign("a zip archive with no exported program");
}

std::string root_of(const Archive& archive) {
  const std::optional<std::string> root = archive.folder_of("/archive_format");
  if (!root) explain_other_archive(archive);
  return *root;
}

// In the order that they were saved in, but with "model" first.
std::vector<std::string> model_names(const Archive& archive) {
  const std::string root = root_of(archive), folder = root + "/models/";
  constexpr std::string_view ending = ".json";
  std::vector<std::string> names;
  bool compiled = false;
  for (const auto& [entry, index] : archive.entries()) {
    compiled = compiled || entry.starts_with(root + "/data/aotinductor/");
    if (!entry.starts_with(folder) || !entry.ends_with(ending)) continue;
    names.push_back(entry.substr(folder.size(), entry.size() - folder.size() - ending.size()));
  }
  if (names.empty()) foreign(compiled ? "an AOTInductor package, with no graph" : "an archive with no graph");
  std::ranges::sort(names, {}, [&](const std::string& name) {
    return name == "model" ? -1 : archive.entries().at(str(folder, name, ending));
  });
  return names;
}

// The files that each hold one weight, under any number of names, and nothing else.
std::set<std::string> whole_files(const Archive& archive, const std::vector<aten::Payload>& payloads) {
  std::map<std::string, const HostWeight*> firsts;
  std::set<std::string> files, others;
  for (const auto& [weight, file, offset, pickled] : payloads) {
    const HostWeight& first = *firsts.try_emplace(file, &weight).first->second;
    const uint64_t size = archive.size_of(file);
    const bool is_whole = size > 0 && aten::span_of(weight) == size && aten::is_dense(weight) &&
                          weight.dtype == first.dtype && weight.sizes == first.sizes;
    (is_whole ? files : others).insert(file);
  }
  for (const std::string& file : others) files.erase(file);
  return files;
}

// Gives the bytes of a file in the archive without reading them.
using Postpone = std::function<Bytes(const std::string&)>;

std::map<std::string, aten::Weight> read_weights(const Archive& archive, const std::string& root,
                                                 const std::string& model, const Program& program,
                                                 const Postpone& postpone) {
  std::set<std::string> wanted;
  for (const aten::Input& input : program.inputs) wanted.insert(input.weight);

  std::vector<aten::Payload> payloads;
  std::map<std::string, Bytes> files;
  uint64_t total = 0;
  for (const char* kind : {"weights", "constants"}) {
    const std::string folder = str(root, "/data/", kind, "/");
    for (aten::Payload& payload :
         aten::parse_payloads(archive.read_text(str(folder, model, "_", kind, "_config.json")))) {
      const std::string& name = payload.weight.name;
      if (!wanted.contains(name)) continue;
      require<UnsupportedError>(!payload.pickled, "weight ", name,
                                " is a tensor subclass, saved as a pickle, and KilnRT reads no pickles");
      payload.file = folder + payload.file;
      const uint64_t size = archive.size_of(payload.file);
      if (files.try_emplace(payload.file).second) total += std::min(size, aten::limits::weight_bytes + 1);
      require<FormatError>(total <= aten::limits::weight_bytes, "the weights take more than ",
                           aten::limits::weight_bytes >> 30, " GiB, the limit");
      const uint64_t span = aten::span_of(payload.weight);
      if (span == 0) payload.offset = 0;
      require<FormatError>(span <= size && payload.offset >= 0 &&
                               payload.offset <= (size - span) / size_of(payload.weight.dtype),
                           "the archive holds too little data for weight ", name,
                           size == 0 ? "; was the model exported with fake or meta tensors?" : "");
      payloads.push_back(std::move(payload));
    }
  }

  const std::set<std::string> later = postpone ? whole_files(archive, payloads) : std::set<std::string>();
  for (auto& [name, bytes] : files) bytes = later.contains(name) ? postpone(name) : archive.read(name);
  std::map<std::string, aten::Weight> weights;
  aten::WeightStore store;
  for (aten::Payload& payload : payloads) {
    HostWeight& weight = payload.weight;
    const Bytes& bytes = files[payload.file];
    if (bytes.source) {
      weights[weight.name] = {{weight.dtype, Shape(weight.sizes.begin(), weight.sizes.end())}, bytes};
    } else {
      weight.data = static_cast<const char*>(bytes.data.get()) + payload.offset * size_of(weight.dtype);
      store.add(weight, bytes);
    }
  }
  weights.merge(std::move(store).finish());
  return weights;
}

Program read_model(const Archive& archive, const std::string& model, const Postpone& postpone = {}) {
  const std::string root = root_of(archive);
  if (archive.has(str(root, "/data/weights/", model, ".pt"))) {
    foreign("an export from PyTorch 2.8, whose weights are a pickle");
  }
  const std::string order = root + "/byteorder";
  require<FormatError>(!archive.has(order) || archive.read_text(order) == "little",
                       "it was saved on a big-endian machine");

  Program program = aten::parse_program(archive.read_text(str(root, "/models/", model, ".json")));
  program.weights = read_weights(archive, root, model, program, postpone);
  return program;
}

}  // namespace

Program read_pt2(const std::string& path) {
  return naming(path, [&] {
    const auto archive = open_archive(path);
    const std::vector<std::string> names = model_names(*archive);
    if (names.size() > 1 && names[0] != "model")
      foreign(str("a package of several programs (", join(names), ")"));
    return read_model(*archive, names[0]);
  });
}

std::vector<std::string> programs_in_pt2(const std::string& path) {
  return naming(path, [&] { return model_names(*open_archive(path)); });
}

Program read_pt2(const std::string& path, const std::string& name) {
  return naming(path, [&] { return read_model(*open_archive(path), name); });
}

std::vector<Program> open_pt2(const std::string& path, const std::vector<std::string>& names) {
  return naming(path, [&] {
    const auto archive = open_archive(path);
    const Postpone postpone = [&](const std::string& entry) {
      return Bytes::from(std::make_shared<EntrySource>(archive, path, entry), archive->size_of(entry));
    };
    std::vector<Program> programs;
    for (const std::string& name : names) programs.push_back(read_model(*archive, name, postpone));
    return programs;
  });
}

}  // namespace kilnrt
