#pragma once

#include <span>
#include <string>
#include <vector>
#include <zerort/zerort.hpp>

#include "gpt/training/corpus.hpp"

namespace gpt {

/// What training needs of a GPT and its engine, whichever library does the arithmetic.
class Network {
 public:
  virtual ~Network() = default;

  virtual zerort::Engine& engine() = 0;

  /// Collective. Returns the batch's loss, summed over its tokens, and gives the engine the
  /// gradients of `scale` times that.
  virtual double backpropagate(const Batch& batch, double scale) = 0;
  /// Collective. What an idle rank calls in place of backpropagate(): the same scopes, no gradient.
  virtual void sit_out() = 0;

  /// Collective in the tensor group. The logits of the token after `tokens`.
  virtual std::vector<float> predict(const zerort::Scope& whole_model,
                                     std::span<const Token> tokens) = 0;
  /// Collective. One of Architecture::tensors(), whole.
  virtual void read(const std::string& name, zerort::Field field, std::span<float> values) = 0;
};

}  // namespace gpt
