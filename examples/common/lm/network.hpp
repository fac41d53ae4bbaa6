#pragma once

#include <functional>
#include <span>
#include <string>
#include <zerort/zerort.hpp>

#include "common/lm/corpus.hpp"

namespace lm {

/// Writes the starting values of the whole tensor with this name.
using Initializer = std::function<void(const std::string& name, std::span<float> values)>;

/// What training needs of a language model and its engine, whichever library does the arithmetic.
class Network {
 public:
  virtual ~Network() = default;

  virtual zerort::Engine& engine() = 0;

  /// Collective. Returns the batch's loss, summed over its tokens, and gives the engine the
  /// gradients of `scale` times that.
  virtual double backpropagate(const Batch& batch, double scale) = 0;
  /// Collective. What an idle rank calls in place of backpropagate(): the same scopes, no gradient.
  virtual void sit_out() = 0;

  /// Collective. One parameter, whole.
  virtual void read(const std::string& name, zerort::Field field, std::span<float> values) = 0;
};

}  // namespace lm
