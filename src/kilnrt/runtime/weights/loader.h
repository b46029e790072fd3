// Takes a build's constants to the device one at a time, and then lets go of the originals.
#pragma once  // internal

#include "kilnrt/runtime/weights/budget.h"
#include "kilnrt/runtime/weights/held.h"
#include "kilnrt/runtime/weights/provenance.h"

namespace kilnrt {

// It reads its value only if the device has no copy in the form that is asked for.
class LoadedConstant final : public ConstantBuffer {
 public:
  LoadedConstant(Backend& backend, Copies copies, const Bytes& bytes, DType dtype);
  // For what folding has just put in `memory`.
  LoadedConstant(Backend& backend, Copies copies, Memory memory, const Type& type, const Digest& digest);

  size_t size() const override { return bytes_.size; }
  Memory keep() override;
  Memory packed(const std::vector<int64_t>& form, const Pack& pack, const Unpack& unpack) override;

  Digest digest();
  // The plain form for the length of the build, so perhaps in the caller's memory.
  Memory lend() const;
  // The same if it needs no copy; else null.
  Memory lend_in_place() const;
  void copy_to(void* address) const;

 private:
  Bytes place() const { return HeldTensor::of(bytes_)->place(); }
  Memory in_place(const Bytes& place) const;
  Memory copy() const;

  Backend& backend_;
  Copies copies_;
  Bytes bytes_;
  DType dtype_;
  Memory kept_;
  BriefMutex mutex_;
  std::optional<Digest> digest_;
};

// One serves all the plans of a build.
class WeightLoader {
 public:
  // `device` is as for Copies.
  WeightLoader(Backend& backend, const std::string& device, WeightBudget budget = {})
      : backend(backend), copies(device, backend.is_on_host()), budget(std::move(budget)) {}

  // Where this build keeps the value.
  Copies copies_of(const Digest& value) const {
    return budget.keeps_on_host(value) ? copies.pinned() : copies;
  }

  // Says that the constant can be read back from a folded buffer with this digest and size.
  void note(const Bytes& constant, const Rearrangement& view, const Digest& folded, size_t size);
  // After the build: moves the tensor to a copy that it can be read back from, or else to one on the host.
  void settle(const HeldTensor& tensor) const;

  Backend& backend;
  const Copies copies;
  WeightBudget budget;

 private:
  struct Part {
    Rearrangement view;
    Digest whole;
    size_t size;
  };

  std::multimap<const ByteSource*, Part> parts_;
};

}  // namespace kilnrt
