// A LibTorch module and its trainer, as the training loop sees them.
#pragma once

#include <torch/nn/module.h>

#include <functional>
#include <span>
#include <string>
#include <vector>
#include <zerort/torch.hpp>

#include "common/lm/job.hpp"
#include "common/lm/network.hpp"

namespace lm {

/// Model::forward() takes tokens, [sequence, position], and returns their logits. `Interface` is
/// Network, or a class that adds to it.
template <class Model, class Interface = Network>
class TorchNetwork : public Interface {
 public:
  template <class... Arguments>
  TorchNetwork(const zerort::World& world, const Job& job, const Arguments&... for_model)
      : model_(for_model...), trainer_(world, job.config, model_, options_for(job)) {}

  zerort::Engine& engine() override { return trainer_.engine(); }

  double backpropagate(const Batch& batch, double scale) override {
    const at::Tensor loss = summed_loss(batch);
    // The trainer applies the FP16 loss scale itself.
    trainer_.backward(loss * (scale / engine().loss_scale()));
    return loss.item<double>();
  }

  /// One token makes the same gathers as a whole batch, and an idle rank's loss is ignored.
  void sit_out() override { backpropagate({.length = 1, .inputs = {0}, .targets = {0}}, 1); }

  void read(const std::string& name, zerort::Field field, std::span<float> values) override {
    engine().read(trainer_.parameter(name), field, values);
  }

 protected:
  at::Tensor tensor_of(std::span<const Token> tokens) const {
    return at::tensor(at::ArrayRef(tokens.data(), tokens.size())).to(trainer_.device(), at::kLong);
  }

  Model model_;
  zerort::TorchTrainer trainer_;

 private:
  static zerort::TorchOptions options_for(const Job& job) {
    return {.configure = [&job](zerort::TorchParameter& parameter) {
      parameter.options.init = std::bind_front(job.initializer, parameter.name);
      if (parameter.tensor.dim() == 1) parameter.group.weight_decay = 0;  // Biases and norms.
    }};
  }

  /// The logits of a batch are the largest activation, so only a few rows at a time exist in FP32:
  /// on the CPU, as many as its cache holds.
  at::Tensor summed_loss(const Batch& batch) const {
    const at::Tensor logits =
        model_.forward(tensor_of(batch.inputs).view({-1, batch.length})).flatten(0, 1);
    const std::int64_t rows = 1 + (logits.is_cpu() ? 1 << 18 : 1 << 26) / logits.size(1);
    const std::vector<at::Tensor> targets = tensor_of(batch.targets).split(rows);
    std::vector<at::Tensor> losses;
    losses.reserve(targets.size());
    for (const at::Tensor& part : logits.split(rows)) {
      const auto loss_of = [wanted = targets[losses.size()]](const at::Tensor& scores) {
        return at::cross_entropy_loss(scores.to(at::kFloat), wanted, {}, at::Reduction::Sum);
      };
      losses.push_back(zerort::recompute(loss_of, part));
    }
    return at::stack(losses).sum();
  }
};

}  // namespace lm
