#include "weight.hpp"

#include <torch/csrc/autograd/variable.h>
#include <torch/version.h>

#include <utility>

#include "tensors.hpp"

namespace zerort {
namespace {

constexpr const char* kOutsideUnit =
    "is sharded at stage 3, and was used outside its unit; open a scope with TorchUnit::gather() "
    "or TorchTrainer::gather_all(). A backward pass opens a unit again for what was computed in "
    "its own scope, on the same thread. After a forward pass within gather_all(), call backward() "
    "within it too";

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 13
// These versions can forbid access to a storage, but have no call that allows it again. The flag is
// private, and an explicit instantiation is the one place where C++ lets it be named.
void allow_access(c10::StorageImpl& storage);

template <bool c10::StorageImpl::* kForbidden>
struct AccessFlag {
  friend void allow_access(c10::StorageImpl& storage) { storage.*kForbidden = false; }
};
template struct AccessFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;
#else
void allow_access(c10::StorageImpl& storage) { storage.clear_data_ptr_access_error_msg_(); }
#endif

}  // namespace

TorchWeight::TorchWeight(std::string name, at::Tensor tensor, Parameter handle, DType type,
                         bool frozen)
    : name_(std::move(name)),
      tensor_(std::move(tensor)),
      handle_(handle),
      type_(type),
      frozen_(frozen) {}

void TorchWeight::attach(c10::Device device, std::int64_t version) {
  const auto options = c10::TensorOptions().dtype(to_scalar_type(type_)).device(device);
  storage_ = c10::make_intrusive<c10::StorageImpl>(
      c10::StorageImpl::use_byte_size_t(),
      tensor_.numel() * static_cast<std::int64_t>(size_of(type_)), c10::DataPtr(nullptr, device),
      /*allocator=*/nullptr, /*resizable=*/false);
  const auto window = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(storage_), c10::DispatchKeySet(options.computeDispatchKey()), options.dtype());
  window.unsafeGetTensorImpl()->set_sizes_contiguous(tensor_.sizes());

  was_in_graph_ = is_in_graph(tensor_);
  tensor_.mutable_grad().reset();
  tensor_.set_data(window);
  tensor_.set_requires_grad(!frozen_);
  tensor_version_ = tensor_._version();
  engine_version_ = version;
  forbid(kOutsideUnit);
}

void TorchWeight::detach() noexcept {
  if (!storage_) return;
  try {
    if (scopes_ == 0) return forbid("was sharded at stage 3, and has gone with its TorchTrainer");
    if (tensor_.storage().unsafeGetStorageImpl() == storage_.get()) {
      tensor_.set_data(tensor_.variable_data().clone());
    }
    forbid("has moved since this view of it was taken, because its TorchTrainer is gone");
  } catch (const std::exception&) {
    forbid("has gone with its TorchTrainer, for want of memory for a copy");
  }
}

void TorchWeight::show(const Scope& scope) {
  if (scopes_++ > 0) return;
  allow_access(*storage_);
  point_at(scope[handle_].address());
  aliases_.forbid_unless_equal(tensor_);
}

void TorchWeight::hide() {
  if (--scopes_ == 0) forbid(kOutsideUnit);
}

// Too late to invalidate graphs here: some operations have saved the weight by now.
void TorchWeight::note_use(std::int64_t version) {
  follow(version);
  last_use_ = next_node_number();
}

void TorchWeight::note_step(std::int64_t version) {
  if (follow(version)) invalidate_graphs();
}

void TorchWeight::note_backward(std::int64_t version, NodeRange graph) {
  follow(version);
  if (!change_) return;
  const bool began_before = graph.first < change_->first;
  const bool ended_before = graph.first == change_->first && graph.end <= change_->end;
  if (began_before || ended_before) invalidate_graphs();
}

void TorchWeight::note_unrecorded_use() {
  constexpr std::size_t kUsesKept = 1 << 10;
  const std::pair use(thread_number(), next_node_number());
  if (frozen_ || (!unrecorded_uses_.empty() && unrecorded_uses_.back() == use)) return;
  if (unrecorded_uses_.size() == kUsesKept) unrecorded_uses_.pop_front();
  unrecorded_uses_.push_back(use);
}

std::optional<std::uint64_t> TorchWeight::first_caller_in(const TorchGraph& graph) const {
  for (const auto& [thread, next] : unrecorded_uses_) {
    if (const std::optional<std::uint64_t> caller = graph.caller_at(thread, next)) return caller;
  }
  return std::nullopt;
}

bool TorchWeight::follow(std::int64_t version) {
  if (std::exchange(engine_version_, version) == version) return false;
  aliases_.forbid();
  const std::optional<std::uint64_t> use = std::exchange(last_use_, std::nullopt);
  // Each thread numbers its own nodes, so the numbers may even have gone back.
  if (use && *use < next_node_number()) change_ = {*use, next_node_number()};
  return true;
}

void TorchWeight::invalidate_graphs() {
  torch::autograd::impl::bump_version(tensor_);
  ++tensor_version_;
  change_.reset();
}

void TorchWeight::check_untouched(bool frozen_in_engine) {
  if (tensor_.storage().unsafeGetStorageImpl() != storage_.get()) {
    throw InputError("'" + name_ + "' no longer holds the engine's weights; move, cast or load a " +
                     "module before giving it to a TorchTrainer");
  }
  if (tensor_.requires_grad() == frozen_ || frozen_in_engine != frozen_) {
    throw InputError("'" + name_ + "' was " + (frozen_ ? "unfrozen" : "frozen") +
                     " after its TorchTrainer was made; call TorchTrainer::" +
                     (frozen_ ? "unfreeze()" : "freeze()") + " for that");
  }
  if (std::exchange(tensor_version_, tensor_._version()) != tensor_._version()) {
    throw InputError("'" + name_ + "' was modified in place, which may have spoiled its master; " +
                     "set it with Engine::write()");
  }
}

void TorchWeight::point_at(const void* data) {
  storage_->set_data_ptr_noswap(c10::DataPtr(const_cast<void*>(data), storage_->device()));
}

void TorchWeight::forbid(const std::string& reason) {
  point_at(nullptr);
  storage_->release_data_and_set_meta_custom_data_ptr_error_msg_("'" + name_ + "' " + reason);
}

}  // namespace zerort
