#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <vector>
#include <zerort/torch.hpp>

#include "registry.hpp"
#include "weight.hpp"

namespace zerort {

/// A module's parameters and buffers, declared as a Model. Making one leaves the module as it is.
struct TorchDeclaration {
  struct Members {
    Unit unit;
    /// Null for a run of parameters that lie outside every TorchUnit.
    TorchUnit* module = nullptr;
    std::vector<std::size_t> weights;
    /// Whether any of them is not rank-local.
    bool shared = false;
    /// Those that are open now.
    int scopes = 0;
  };
  struct Buffer {
    std::string name;
    at::Tensor tensor;
    /// What it is to hold: the same, unless it has to be cast, moved or made contiguous.
    at::Tensor values;
    /// Whether it is not persistent, or lies in a module whose parameters are all rank-local.
    bool local = false;
  };

  TorchDeclaration(torch::nn::Module& module, const TorchOptions& options, const Config& config,
                   c10::Device device);

  Model model;
  /// The model's buffers point to it.
  std::unique_ptr<TorchRegistry> registry;
  std::vector<TorchWeight> weights;
  std::vector<Members> units;
  int whole_model_scopes = 0;
  /// Until the module has been given their values.
  std::vector<Buffer> buffers;
  /// The buffers whose values a cast has changed, although the config did not ask for it.
  std::vector<std::string> rounded;
  /// By each of a weight's names.
  std::map<std::string, Parameter> handles;
};

/// Where the module's parameters are.
c10::Device device_of(const torch::nn::Module& module);

}  // namespace zerort
