#include "kilnrt/convert/registry.h"

#include <algorithm>
#include <mutex>

#include "kilnrt/base/locks.h"
#include "kilnrt/convert/added.h"
#include "kilnrt/convert/convert.h"

namespace kilnrt {

// Each family is a file that defines `Rows <family>_converters()`.
// clang-format off
#define KILNRT_FAMILIES(X) \
  X(activation) \
  X(binary) \
  X(bits) \
  X(calls) \
  X(complex) \
  X(contraction) \
  X(control) \
  X(creation) \
  X(cumulative) \
  X(flex_attention) \
  X(fourier) \
  X(group_norm) \
  X(indexing) \
  X(joining) \
  X(linalg) \
  X(loss) \
  X(normalization) \
  X(numbers) \
  X(padding) \
  X(paged) \
  X(pointwise) \
  X(pooling) \
  X(products) \
  X(quantization) \
  X(random) \
  X(rearrange) \
  X(recurrent) \
  X(reduction) \
  X(region_pooling) \
  X(resample) \
  X(scans) \
  X(scatter) \
  X(sequences) \
  X(sorting) \
  X(special) \
  X(statistics) \
  X(transformer) \
  X(unary) \
  X(views)
// clang-format on

#define KILNRT_DECLARE(family) Rows family##_converters();
KILNRT_FAMILIES(KILNRT_DECLARE)
#undef KILNRT_DECLARE

namespace {

class Registry {
 public:
  Registry() {
#define KILNRT_ADD(family) add_family(family##_converters());
    KILNRT_FAMILIES(KILNRT_ADD)
#undef KILNRT_ADD
  }

  void add(Row row, bool may_replace) {
    const auto shared = std::make_shared<const Row>(std::move(row));
    const std::scoped_lock lock(mutex_);
    if (may_replace) has_added = true;
    std::istringstream names(shared->operators);
    for (std::string name; names >> name;) {
      const size_t colons = name.find("::");
      const std::string key = colons == std::string::npos ? "aten." + name : name.replace(colons, 2, ".");
      require(rows_.insert_or_assign(key, shared).second || may_replace, key, " has two converters");
    }
  }

  std::shared_ptr<const Row> find(const std::string& name, const std::string& overload) {
    const std::scoped_lock lock(mutex_);
    auto found = rows_.find(name + overload);
    if (found == rows_.end()) found = rows_.find(name);
    return found == rows_.end() ? nullptr : found->second;
  }

  std::vector<std::string> names() {
    const std::scoped_lock lock(mutex_);
    std::vector<std::string> names;
    names.reserve(rows_.size());
    for (const auto& [name, row] : rows_) names.push_back(name);
    return names;
  }

  std::atomic<bool> has_added = false;

 private:
  void add_family(Rows rows) {
    for (Row& row : rows) add(std::move(row), false);
  }

  BriefMutex mutex_;
  std::map<std::string, std::shared_ptr<const Row>> rows_;
};

Registry& registry() {
  static Registry instance;
  return instance;
}

}  // namespace

bool has_added_converters() { return registry().has_added; }

void register_converter(Row row) { registry().add(std::move(row), true); }

std::vector<std::string> supported_operators() { return registry().names(); }

Match find_converter(const std::string& target) {
  const size_t dot = std::ranges::count(target, '.') < 2 ? target.size() : target.rfind('.');
  const std::string name = target.substr(0, dot);
  const std::string overload = target.substr(dot);
  if (auto row = registry().find(name, overload)) return {row};
  if (!name.starts_with("aten.")) return {};

  constexpr std::string_view augmented = "aten.__i", copy = "_copy";
  if (name.starts_with(augmented)) {
    return {.row = registry().find("aten.__" + name.substr(augmented.size()), overload), .in_place = true};
  }
  if (name.ends_with("_"))
    return {.row = registry().find(name.substr(0, dot - 1), overload), .in_place = true};
  if (name.ends_with(copy)) {
    const auto row = registry().find(name.substr(0, dot - copy.size()), overload);
    if (row && row->is_view != nullptr) return {.row = row, .copies = true};
  }
  return {};
}

}  // namespace kilnrt
