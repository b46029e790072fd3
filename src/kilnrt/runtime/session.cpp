#include "kilnrt/runtime/session.h"

#include "kilnrt/base/error.h"
#include "kilnrt/base/host_memory.h"

namespace kilnrt {

Session::Session(std::shared_ptr<Backend> backend, const std::vector<StateInfo>& states)
    : backend_(std::move(backend)), fence_(backend_->make_fence()) {
  for (const StateInfo& state : states) {
    if (backend_->is_on_host() && state.initial.size >= huge_page && state.initial.is_zero()) {
      memory_->push_back(allocate_mapped(state.initial.size));
      continue;
    }
    memory_->push_back(backend_->allocate(std::max<size_t>(state.initial.size, 1)));
    write(memory_->size() - 1, state.initial);
  }
}

void Session::addresses_of(const std::vector<size_t>& indices, std::vector<void*>& addresses) const {
  addresses.clear();
  for (const size_t index : indices) addresses.push_back((*memory_)[index].get());
}

void Session::wait() {
  if (queue_) fence_->wait();
  queue_.reset();
}

void Session::before_call(Stream stream) {
  if (queue_ != queue_of(stream)) wait();
  queue_ = queue_of(stream);
}

HostTensor Session::read(size_t index, const Type& type) {
  wait();
  HostTensor tensor = HostTensor::empty(type.dtype, evaluate(type.shape, {}));
  backend_->copy(tensor.data.get(), (*memory_)[index].get(), tensor.bytes(), nullptr);
  backend_->wait(nullptr);
  return tensor;
}

Bytes Session::value(size_t index, const Type& type) {
  wait();
  const size_t size = count_of(type.shape).value() * size_of(type.dtype);
  const bool is_here = backend_->is_on_host();
  const Bytes present{is_here ? (*memory_)[index] : read(index, type).data, size};
  if (present.is_zero()) return Bytes::zeros(size);
  return is_here ? Bytes::copy_of(present.data.get(), size) : present;
}

void Session::write(size_t index, const Bytes& value) {
  wait();
  const Bytes host = value.on_host();
  if (host.is_zero()) {
    backend_->clear((*memory_)[index].get(), host.size);
  } else {
    backend_->copy((*memory_)[index].get(), host.data.get(), host.size, nullptr);
  }
  backend_->wait(nullptr);
  host.drop_pages();
}

}  // namespace kilnrt
