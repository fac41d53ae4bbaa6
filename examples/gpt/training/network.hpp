#pragma once

#include <span>
#include <vector>
#include <zerort/zerort.hpp>

#include "common/lm/network.hpp"

namespace gpt {

/// A GPT, which also writes a sample when it is trained.
class Network : public lm::Network {
 public:
  /// Collective in the tensor group. The logits of the token after `tokens`.
  virtual std::vector<float> predict(const zerort::Scope& whole_model,
                                     std::span<const lm::Token> tokens) = 0;
};

}  // namespace gpt
