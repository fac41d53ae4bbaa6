#include "gpt/training/architecture.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <random>

namespace gpt {

void Architecture::check(int tensor_ranks) const {
  if (width % heads != 0) {
    throw zerort::InputError(
        fmt::format("the width, {}, must be a multiple of the number of heads, {}", width, heads));
  }
  if (heads % tensor_ranks != 0) {
    throw zerort::InputError(
        fmt::format("tensor_parallel.autotp_size is {}; it must divide the number of heads, {}",
                    tensor_ranks, heads));
  }
}

std::vector<zerort::TensorInfo> Architecture::tensors() const {
  std::vector<zerort::TensorInfo> all;
  const auto add = [&](const std::string& name, const zerort::Shape& shape) {
    all.push_back({"transformer." + name, zerort::DType::f32, shape});
  };
  const auto add_layer = [&](const std::string& name, const zerort::Shape& weight) {
    add(name + ".weight", weight);
    add(name + ".bias", {weight.extents().back()});
  };
  add("wte.weight", {vocabulary, width});
  add("wpe.weight", {positions, width});
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    const std::string block = fmt::format("h.{}.", layer);
    add_layer(block + "ln_1", {width});
    add_layer(block + "attn.c_attn", {width, 3 * width});
    add_layer(block + "attn.c_proj", {width, width});
    add_layer(block + "ln_2", {width});
    add_layer(block + "mlp.c_fc", {width, inner_width});
    add_layer(block + "mlp.c_proj", {inner_width, width});
  }
  add_layer("ln_f", {width});
  return all;
}

std::int64_t Architecture::parameters() const {
  std::int64_t count = 0;
  for (const zerort::TensorInfo& tensor : tensors()) count += tensor.shape.elements();
  return count;
}

Initializer random_initializer(const Architecture& architecture, std::uint64_t seed) {
  return [layers = architecture.layers, seed](const std::string& name, std::span<float> values) {
    if (name.ends_with(".bias")) return std::fill(values.begin(), values.end(), 0.0F);
    if (name.find(".ln_") != std::string::npos)
      return std::fill(values.begin(), values.end(), 1.0F);

    float deviation = 0.02F;
    // Each block adds two projections to the residual stream, whose variance should not grow.
    if (name.ends_with("c_proj.weight")) deviation /= std::sqrt(2 * static_cast<float>(layers));
    const std::string key = fmt::format("{} {}", seed, name);
    std::seed_seq sequence(key.begin(), key.end());
    std::mt19937 random(sequence);
    std::normal_distribution<float> normal(0, deviation);
    for (float& value : values) value = normal(random);
  };
}

}  // namespace gpt
