#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>
#include <zerort/torch.hpp>

namespace zerort {

/// The tensors that a module had registered when its trainer was made, beside those it has now.
class TorchRegistry {
 public:
  explicit TorchRegistry(torch::nn::Module& module);

  /// Has checkpoints carry whichever tensor the module holds under this name at the time.
  void declare_buffer(Model& model, const std::string& name, const at::Tensor& tensor);

  /// Throws InputError if a parameter has been replaced, or one has been added that needs training.
  /// Returns the names of the other new tensors, which only checkpoints miss.
  std::vector<std::string> compare();

 private:
  View locate(const std::string& name);

  torch::nn::Module* module_;
  std::weak_ptr<const void> life_;  // The module may go first.
  std::map<std::string, at::Tensor> parameters_;
  std::map<std::string, at::Tensor> buffers_;
  std::string first_buffer_;
};

bool is_persistent(const at::Tensor& buffer);

/// What to say of a name that TorchRegistry::compare() returns.
std::string describe_latecomer(const std::string& name);

}  // namespace zerort
