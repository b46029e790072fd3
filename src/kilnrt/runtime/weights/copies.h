// The copies of tensors that this process's engines have on their devices, so that none is made twice.
#pragma once  // internal

#include <array>

#include "kilnrt/plan/backend.h"

namespace kilnrt {

// Stands for a tensor's value: equal digests mean equal bytes.
using Digest = std::array<uint64_t, 2>;

Digest digest_of(const void* data, size_t size);
// One that no other value has, for a tensor that is not worth reading.
Digest unique_digest();

// It only knows of copies. Each lasts while a routine or a model uses it.
class Copies {
 public:
  // Tells a back end's ways of packing apart. It is empty for the plain one, which the plan lays out.
  using Form = std::vector<int64_t>;

  // Engines share copies if they name the same `device`.
  Copies(std::string device, bool on_host, bool is_pinned = false)
      : device_(std::move(device)), on_host_(on_host), is_pinned_(is_pinned) {}

  // Those of the same device's streamed weights, which are in page-locked memory.
  Copies pinned() const { return {device_ + " pinned", true, true}; }
  bool is_pinned() const { return is_pinned_; }

  // Null if there is none.
  Memory find(const Digest& value, const Form& form = {}) const;
  void add(const Digest& value, const Memory& copy, const Form& form = {},
           const ConstantBuffer::Unpack& unpack = {}) const;
  // The value as some copy can give it back, which then lasts as long.
  std::optional<Bytes> read_back(const Digest& value, size_t size) const;

  static void forget_freed();

 private:
  std::string device_;
  bool on_host_, is_pinned_;
};

}  // namespace kilnrt
