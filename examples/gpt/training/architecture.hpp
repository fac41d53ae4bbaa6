// GPT-2's sizes and tensors, under Hugging Face's names.
#pragma once

#include <cstdint>
#include <vector>
#include <zerort/safetensors.hpp>

#include "common/lm/network.hpp"

namespace gpt {

using lm::Batch;
using lm::Initializer;
using lm::Token;

/// The vocabulary of a model that reads text as bytes.
constexpr std::int64_t kBytes = 256;

struct Architecture {
  std::int64_t vocabulary = kBytes;
  std::int64_t positions = 64;
  std::int64_t layers = 4;
  std::int64_t heads = 4;
  std::int64_t width = 128;
  std::int64_t inner_width = 4 * width;
  double epsilon = 1e-5;

  /// Throws InputError for sizes that do not fit each other, or a tensor group of this size.
  void check(int tensor_ranks) const;
  /// In the order of the forward pass, without the tied lm_head.weight. Linear layers' weights are
  /// [inputs, outputs].
  std::vector<zerort::TensorInfo> tensors() const;
  std::int64_t parameters() const;
};

/// GPT-2's initialisation. A tensor's values depend on the seed and its name alone.
Initializer random_initializer(const Architecture& architecture, std::uint64_t seed);

}  // namespace gpt
