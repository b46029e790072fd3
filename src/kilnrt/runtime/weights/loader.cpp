#include "kilnrt/runtime/weights/loader.h"

#include "kilnrt/base/hooks.h"
#include "kilnrt/plan/arena.h"
#include "kilnrt/program/read.h"
#include "kilnrt/runtime/device.h"

namespace kilnrt {
namespace {

Bytes as_held(const Bytes& bytes, std::optional<Digest> digest = {}) {
  if (HeldTensor::of(bytes)) return bytes;
  return Bytes::from(std::make_shared<HeldTensor>(bytes, false, digest), bytes.size);
}

// A mapped file's pages count as the process's memory until they are given back.
Memory until_read(Memory memory, const Bytes& bytes) {
  void* address = memory.get();
  return {address, [memory = std::move(memory), bytes = Bytes(bytes)](void* /*same*/) mutable {
            bytes.drop_pages();
            bytes = {};
            memory.reset();
          }};
}

Bytes view_in(const Bytes& whole, const Rearrangement& view) {
  const Location location = location_of(whole);
  const char* first = static_cast<const char*>(location.address) + view.offset * size_of(view.dtype);
  return bytes_in({"", first, view.dtype, view.sizes, view.strides, location.on_host ? nullptr : download},
                  whole.data);
}

// A view of bytes that have to be unpacked first.
class PackedPart final : public ByteSource {
 public:
  PackedPart(Bytes whole, Rearrangement view) : whole_(std::move(whole)), view_(std::move(view)) {}
  Bytes fetch() const override { return own_copy(view_in(whole_.on_host(), view_)); }

 private:
  Bytes whole_;
  Rearrangement view_;
};

}  // namespace

LoadedConstant::LoadedConstant(Backend& backend, Copies copies, const Bytes& bytes, DType dtype)
    : backend_(backend), copies_(std::move(copies)), bytes_(as_held(bytes)), dtype_(dtype) {}

LoadedConstant::LoadedConstant(Backend& backend, Copies copies, Memory memory, const Type& type,
                               const Digest& digest)
    : backend_(backend), copies_(std::move(copies)), dtype_(type.dtype), kept_(std::move(memory)) {
  bytes_.size = bytes_of(type, {});
  bytes_ = as_held(bytes_, digest);
  copies_.add(digest, kept_);
}

Digest LoadedConstant::digest() {
  if (const std::lock_guard lock(mutex_); digest_) return *digest_;
  const Digest digest = HeldTensor::of(bytes_)->digest();
  const std::lock_guard lock(mutex_);
  return digest_.emplace(digest);
}

Memory LoadedConstant::in_place(const Bytes& place) const {
  const Location location = location_of(place);
  const bool is_aligned = reinterpret_cast<uintptr_t>(location.address) % backend_.alignment() == 0;
  if (size() == 0 || !location.address || !is_aligned || !backend_.can_read(location)) return nullptr;
  return {std::const_pointer_cast<void>(place.data), const_cast<void*>(location.address)};
}

void LoadedConstant::copy_to(void* address) const {
  check_interrupt();
  const Bytes from = place();
  if (const Location location = location_of(from); location.address && backend_.can_read(location))
    return backend_.copy(address, location.address, size(), nullptr);
  const Bytes host = from.on_host();
  backend_.copy(address, host.data.get(), size(), nullptr);
  host.drop_pages();
}

Memory LoadedConstant::copy() const {
  // Bytes that lie nowhere are fetched into memory of their own, which the CPU can keep.
  if (const Bytes from = place(); size() > 0 && !location_of(from).address) {
    check_interrupt();
    return backend_.upload(own_copy(from));
  }
  Memory memory = backend_.allocate(std::max<size_t>(size(), 1));
  copy_to(memory.get());
  return memory;
}

Memory LoadedConstant::lend_in_place() const {
  if (kept_) return kept_;
  const Bytes from = place();
  Memory memory = in_place(from);
  return memory ? until_read(std::move(memory), from) : nullptr;
}

Memory LoadedConstant::lend() const {
  Memory memory = lend_in_place();
  return memory ? memory : copy();
}

Memory LoadedConstant::keep() {
  const Bytes from = place();
  if (!kept_ && HeldTensor::of(bytes_)->is_shared()) kept_ = in_place(from);
  if (!kept_) kept_ = copies_.find(digest());
  if (kept_) return kept_;
  if (copies_.is_pinned()) {
    copy_to((kept_ = backend_.allocate_pinned(size())).get());
  } else if (!is_borrowed(from) && !from.pins_more()) {
    kept_ = in_place(from);
  }
  if (!kept_) kept_ = copy();
  copies_.add(digest(), kept_);
  return kept_;
}

Memory LoadedConstant::packed(const std::vector<int64_t>& form, const Pack& pack, const Unpack& unpack) {
  Copies::Form typed = form;
  typed.push_back(static_cast<int>(dtype_));
  if (Memory known = copies_.find(digest(), typed)) return known;
  check_interrupt();
  Memory fresh = pack(lend().get());
  if (fresh) copies_.add(digest(), fresh, typed, unpack);
  return fresh;
}

void WeightLoader::note(const Bytes& constant, const Rearrangement& view, const Digest& folded, size_t size) {
  if (constant.source) parts_.emplace(constant.source, Part{view, folded, size});
}

void WeightLoader::settle(const HeldTensor& tensor) const {
  if (tensor.is_shared()) return;
  check_interrupt();
  const Bytes original = tensor.place();
  std::optional<Bytes> place = copies_of(tensor.digest()).read_back(tensor.digest(), original.size);
  for (auto [at, end] = parts_.equal_range(&tensor); !place && at != end; ++at) {
    const auto& [view, digest, size] = at->second;
    const std::optional<Bytes> whole = copies_of(digest).read_back(digest, size);
    if (!whole) continue;
    place = location_of(*whole).address
                ? view_in(*whole, view)
                : Bytes::from(std::make_shared<PackedPart>(*whole, view), original.size);
  }
  if (!place) {
    place = own_copy(original);
    place->drop_pages();
  }
  tensor.move_to(*place);
}

}  // namespace kilnrt
