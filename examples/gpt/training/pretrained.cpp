#include "gpt/training/pretrained.hpp"

#include <string_view>

#include "common/lm/model_config.hpp"

namespace gpt {
namespace {

/// A key that config.json leaves out has the default of transformers' GPT2Config.
Architecture read_architecture(const lm::ModelConfig& config) {
  config.only("model_type", "gpt2");
  config.only("activation_function", "gelu_new");
  config.only("tie_word_embeddings", true);
  config.only("scale_attn_weights", true);
  config.only("scale_attn_by_inverse_layer_idx", false);
  config.only("add_cross_attention", false);
  const std::int64_t width = config.size("n_embd", 768);
  return {.vocabulary = config.size("vocab_size", 50257),
          .positions = config.size("n_positions", 1024),
          .layers = config.size("n_layer", 12, 10'000),
          .heads = config.size("n_head", 12),
          .width = width,
          .inner_width = config.size("n_inner", 4 * width, 1 << 26),
          .epsilon = config.positive("layer_norm_epsilon", 1e-5)};
}

}  // namespace

Pretrained::Pretrained(const std::filesystem::path& folder)
    : architecture_(read_architecture(lm::ModelConfig(folder))), weights_(folder) {
  for (const zerort::TensorInfo& tensor : architecture_.tensors()) {
    weights_.check(name_in_file(tensor.name), tensor.shape);
  }
}

void Pretrained::read(const std::string& name, std::span<float> values) const {
  weights_.reader().read(name_in_file(name), values);
}

/// A model that was saved without its head, as openai-community/gpt2 was, has no prefix.
std::string Pretrained::name_in_file(const std::string& name) const {
  constexpr std::string_view kPrefix = "transformer.";
  return weights_.reader().find("wte.weight") ? name.substr(kPrefix.size()) : name;
}

}  // namespace gpt
