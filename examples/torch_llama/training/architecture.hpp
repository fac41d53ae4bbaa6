// The sizes and tensors of a model of the Llama family, under Hugging Face's names.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>
#include <zerort/safetensors.hpp>

namespace llama {

/// A linear layer, whose weight is [outputs, inputs].
struct Projection {
  std::string name;
  std::int64_t inputs = 0;
  std::int64_t outputs = 0;
  bool bias = false;
};

struct Architecture {
  /// "Llama" or "Qwen2", as the names of transformers' classes begin.
  std::string family;
  std::int64_t vocabulary = 0;
  std::int64_t positions = 0;
  std::int64_t layers = 0;
  std::int64_t width = 0;
  std::int64_t inner_width = 0;
  std::int64_t heads = 0;
  std::int64_t key_value_heads = 0;
  std::int64_t head_width = 0;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  /// Whether lm_head is the embedding table.
  bool tied = false;
  /// The token whose embedding gets no gradient from being looked up, or -1.
  std::int64_t padding_token = -1;
  double epsilon = 0;
  /// Radians from one position to the next, for each pair of a head's elements.
  std::vector<float> rope_frequencies;

  /// Queries, keys, values and output.
  std::array<Projection, 4> attention() const;
  /// Gate, up and down.
  std::array<Projection, 3> mlp() const;
  /// Those of every layer, under their whole names.
  std::vector<Projection> projections() const;
  /// Without lm_head.weight if it is tied.
  std::vector<zerort::TensorInfo> tensors() const;
};

}  // namespace llama
