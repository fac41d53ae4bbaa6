#include "registry.hpp"

#include <torch/csrc/autograd/variable.h>
#include <torch/nn/module.h>

#include <unordered_set>

#include "tensors.hpp"

namespace zerort {
namespace {

/// A tensor's name in autograd, which LibTorch itself leaves empty.
constexpr const char* kNonPersistent = "zerort.non_persistent";

/// Expires when the module is destroyed, wherever that lives.
std::weak_ptr<const void> life_of(torch::nn::Module& module) {
  if (!module.weak_from_this().expired()) return module.weak_from_this();
  // This pointer owns nothing. But the module keeps a weak one to it, and with that its deleter.
  const auto token = std::make_shared<char>();
  const std::shared_ptr<torch::nn::Module> lent(&module, [token](torch::nn::Module*) {});
  return token;
}

}  // namespace

at::Tensor non_persistent(at::Tensor buffer) {
  torch::autograd::impl::set_name(buffer, kNonPersistent);
  return buffer;
}

bool is_persistent(const at::Tensor& buffer) { return buffer.name() != kNonPersistent; }

TorchRegistry::TorchRegistry(torch::nn::Module& module) : module_(&module), life_(life_of(module)) {
  for (const auto& item : module.named_parameters()) parameters_[item.key()] = item.value();
}

void TorchRegistry::declare_buffer(Model& model, const std::string& name,
                                   const at::Tensor& tensor) {
  buffers_[name] = tensor;
  if (!is_persistent(tensor)) return;
  if (first_buffer_.empty()) first_buffer_ = name;
  model.add_buffer(name, [this, name] { return locate(name); });
}

std::vector<std::string> TorchRegistry::compare() {
  if (life_.expired()) return {};
  const auto buffers = module_->named_buffers();
  for (const auto& item : buffers) {
    const auto declared = buffers_.find(item.key());
    if (declared != buffers_.end()) declared->second = item.value();
  }
  // A second name for one of these loses nothing.
  std::unordered_set<const c10::TensorImpl*> known;
  for (const auto* tensors : {&parameters_, &buffers_}) {
    for (const auto& [name, tensor] : *tensors) known.insert(tensor.unsafeGetTensorImpl());
  }

  std::vector<std::string> latecomers;
  for (const auto& item : module_->named_parameters()) {
    const auto declared = parameters_.find(item.key());
    if (declared != parameters_.end() && !declared->second.is_same(item.value())) {
      throw InputError("parameter '" + item.key() + "' was replaced after its TorchTrainer was " +
                       "made; set its values with Engine::write(), or make a new trainer");
    }
    if (known.contains(item.value().unsafeGetTensorImpl())) continue;
    if (item.value().requires_grad()) {
      throw InputError("parameter '" + item.key() + "' was registered after its TorchTrainer was " +
                       "made, and would not be trained; register it before");
    }
    latecomers.push_back(item.key());
  }
  for (const auto& item : buffers) {
    if (known.contains(item.value().unsafeGetTensorImpl())) continue;
    if (is_persistent(item.value())) latecomers.push_back(item.key());
  }
  return latecomers;
}

View TorchRegistry::locate(const std::string& name) {
  // The engine asks for every buffer in turn, so one walk through the module serves them all.
  if (name == first_buffer_) {
    const std::vector<std::string> latecomers = compare();
    if (!latecomers.empty()) throw InputError(describe_latecomer(latecomers.front()));
  }
  const at::Tensor& tensor = buffers_.at(name);
  check_dense_buffer(name, tensor);
  if (!tensor.is_contiguous()) tensor.set_data(tensor.variable_data().contiguous());
  const at::Tensor values = tensor.variable_data();
  // What DType cannot name, such as a mask of bool, is kept as bytes. So is int8, as the first
  // release's checkpoints have it.
  const bool named = to_dtype(values.scalar_type()) && values.scalar_type() != at::kChar;
  return view_of(named ? values : at::atleast_1d(values).view(at::kByte));
}

std::string describe_latecomer(const std::string& name) {
  return "'" + name + "' was registered after its TorchTrainer was made, so no checkpoint or " +
         "export can hold it; register it before";
}

}  // namespace zerort
