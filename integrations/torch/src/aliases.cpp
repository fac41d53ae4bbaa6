#include "aliases.hpp"

#include <map>
#include <utility>

#include "weight.hpp"

namespace zerort {

TorchAliases::TorchAliases(std::string name, const at::Tensor& former)
    : name_(std::move(name)), unchecked_(former), storage_(former.storage().getWeakStorageImpl()) {}

void TorchAliases::forbid() {
  unchecked_.reset();
  if (const auto storage = storage_.lock()) {
    storage->release_data_and_set_meta_custom_data_ptr_error_msg_(
        "this view of '" + name_ + "' is older than its TorchTrainer, and does not follow the " +
        "weight; take the view in forward(), or keep a clone()");
  }
  storage_.reset();
}

void TorchAliases::forbid_unless_equal(const at::Tensor& weight) {
  if (!unchecked_.defined()) return;
  const at::Tensor former = std::exchange(unchecked_, {});
  try {
    if (!former.to(weight.device(), weight.scalar_type()).equal(weight.variable_data())) forbid();
  } catch (const c10::Error&) {
    forbid();  // As another weight on the same memory has done.
  }
}

void guard_aliases(std::span<TorchWeight> weights, std::span<const at::Tensor> former,
                   const std::function<void(const std::string&)>& warn) {
  // Several weights may have been parts of one tensor.
  struct Parts {
    std::size_t count = 0;
    std::size_t bytes = 0;
  };
  std::map<const c10::StorageImpl*, Parts> by_storage;
  for (const at::Tensor& tensor : former) {
    Parts& parts = by_storage[tensor.storage().unsafeGetStorageImpl()];
    ++parts.count;
    parts.bytes += tensor.nbytes();
  }
  for (std::size_t index = 0; index < weights.size(); ++index) {
    TorchWeight& weight = weights[index];
    const c10::Storage& storage = former[index].storage();
    const Parts& parts = by_storage[storage.unsafeGetStorageImpl()];
    if (storage.use_count() == parts.count || parts.bytes == 0) continue;
    if (parts.bytes < storage.nbytes()) {
      warn("'" + weight.name() + "' was part of a larger tensor, whose views do not follow it");
    } else if (weight.frozen() || !weight.was_in_graph()) {
      weight.set_aliases({weight.name(), former[index]});
    } else {
      TorchAliases(weight.name(), former[index]).forbid();
    }
  }
}

}  // namespace zerort
