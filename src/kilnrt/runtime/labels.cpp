#include "kilnrt/runtime/labels.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "kilnrt/base/error.h"

namespace kilnrt {
namespace {

using Json = nlohmann::json;

// Null if it is no JSON, or is nested too deeply to walk.
Json parse(const std::string& text) {
  constexpr int deepest = 200;
  const auto keeps = [](int depth, Json::parse_event_t, Json&) { return depth <= deepest; };
  Json json = Json::parse(text, keeps, false);
  return json.is_discarded() ? Json() : json;
}

// A mapping's context lists its keys, and a dataclass's its fields and then those that are None.
Json keys_in(const Json& context, size_t count) {
  Json keys = context.is_string() ? parse(context) : Json();
  if (keys.is_array() && keys.size() == 2 && keys[0].is_array() && keys[1].is_array()) keys = Json(keys[0]);
  return keys.is_array() && keys.size() == count ? keys : Json();
}

// For each leaf of one of PyTorch's serialized TreeSpecs, its path, or nothing if that has no key in it.
void list_leaves(const Json& tree, const std::string& path, bool has_key, std::vector<std::string>& leaves) {
  if (tree.at("type").is_null()) return leaves.push_back(has_key ? path.substr(1) : "");
  const Json& children = tree.at("children_spec");
  const Json keys = keys_in(tree.at("context"), children.size());
  for (size_t i = 0; i < children.size(); ++i) {
    const Json label = keys.is_null() ? Json(i) : keys[i];
    const std::string word = label.is_string() ? label.get<std::string>() : label.dump();
    list_leaves(children.at(i), str(path, ".", word), has_key || !keys.is_null(), leaves);
  }
}

std::vector<std::string> leaf_paths(const Signature& signature) {
  std::vector<std::string> paths;
  try {
    list_leaves(parse(signature.out_spec).at(1), "", false, paths);
  } catch (const Json::exception&) {
    paths.clear();  // a network that was built by hand has no spec
  }
  paths.resize(signature.outputs.size());
  return paths;
}

std::vector<Type> types_of(const Plan& plan, const std::vector<kernel::BufferId>& buffers) {
  using Role = kernel::Buffer::Role;
  std::vector<Type> types;
  std::set<kernel::BufferId> seen = {kernel::none};
  for (const kernel::BufferId id : buffers) {
    if (!seen.insert(id).second) continue;
    const kernel::Buffer& buffer = plan.buffers[id];
    if (buffer.role != Role::fault && buffer.role != Role::seed) types.push_back(buffer.type);
  }
  return types;
}

}  // namespace

std::vector<std::string> output_names(const Model& model) {
  const std::vector<std::string> paths = leaf_paths(model.signature);
  std::vector<std::string> names, numbered;
  for (size_t i = 0; i < paths.size(); ++i) {
    if (model.signature.outputs[i].kind != Port::Kind::constant) names.push_back(paths[i]);
  }
  names.resize(model.network->outputs.size());
  for (size_t port = 0; port < names.size(); ++port) {
    numbered.push_back(str("output_", port));
    if (names[port].empty()) names[port] = numbered.back();
  }
  return std::set(names.begin(), names.end()).size() == names.size() ? names : numbered;
}

ModulePaths::ModulePaths(const Model& model) {
  for (const auto& [path, nodes] : model.submodules) {
    for (const std::string& node : nodes) by_node_[node] = path;
  }
}

std::vector<std::string> ModulePaths::of_step(const std::string& name) const {
  std::vector<std::string> paths;
  std::istringstream nodes(name);
  for (std::string node; std::getline(nodes, node, '+');) {
    const auto found = by_node_.find(node);
    if (found != by_node_.end() && std::ranges::count(paths, found->second) == 0)
      paths.push_back(found->second);
  }
  return paths;
}

std::vector<Type> inputs_of(const Plan& plan, const kernel::Step& step) {
  // The operands in their own order, and then what the step's code reads.
  const std::vector<kernel::BufferId> read = reads_of(step);
  std::vector<kernel::BufferId> buffers;
  for (const kernel::View& view : views_of(step)) {
    if (std::ranges::count(read, view.buffer) > 0) buffers.push_back(view.buffer);
  }
  buffers.insert(buffers.end(), read.begin(), read.end());
  return types_of(plan, buffers);
}

std::vector<Type> outputs_of(const Plan& plan, const kernel::Step& step) {
  const kernel::Kernel* last = step.epilogue ? &*step.epilogue : std::get_if<kernel::Kernel>(&step.work);
  if (last == nullptr) return types_of(plan, writes_of(step));
  std::vector<kernel::BufferId> stored;
  for (const kernel::Store& store : last->stores) stored.push_back(store.buffer);
  return types_of(plan, stored);
}

}  // namespace kilnrt
