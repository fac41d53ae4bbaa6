#include "torch_llama/training/architecture.hpp"

#include <fmt/core.h>

namespace llama {

std::array<Projection, 4> Architecture::attention() const {
  return {{{"q_proj", width, heads * head_width, qkv_bias},
           {"k_proj", width, key_value_heads * head_width, qkv_bias},
           {"v_proj", width, key_value_heads * head_width, qkv_bias},
           {"o_proj", heads * head_width, width, output_bias}}};
}

std::array<Projection, 3> Architecture::mlp() const {
  return {{{"gate_proj", width, inner_width, mlp_bias},
           {"up_proj", width, inner_width, mlp_bias},
           {"down_proj", inner_width, width, mlp_bias}}};
}

std::vector<Projection> Architecture::projections() const {
  std::vector<Projection> all;
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    const auto add = [&](const char* parent, const Projection& projection) {
      all.emplace_back(projection)
          .name.insert(0, fmt::format("model.layers.{}.{}.", layer, parent));
    };
    for (const Projection& projection : attention()) add("self_attn", projection);
    for (const Projection& projection : mlp()) add("mlp", projection);
  }
  return all;
}

std::vector<zerort::TensorInfo> Architecture::tensors() const {
  std::vector<zerort::TensorInfo> all;
  const auto add = [&](const std::string& name, const zerort::Shape& shape) {
    all.push_back({name, zerort::DType::f32, shape});
  };
  add("model.embed_tokens.weight", {vocabulary, width});
  for (const Projection& projection : projections()) {
    add(projection.name + ".weight", {projection.outputs, projection.inputs});
    if (projection.bias) add(projection.name + ".bias", {projection.outputs});
  }
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    add(fmt::format("model.layers.{}.input_layernorm.weight", layer), {width});
    add(fmt::format("model.layers.{}.post_attention_layernorm.weight", layer), {width});
  }
  add("model.norm.weight", {width});
  if (!tied) add("lm_head.weight", {vocabulary, width});
  return all;
}

}  // namespace llama
