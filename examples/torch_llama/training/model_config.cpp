#include "torch_llama/training/model_config.hpp"

#include <fmt/core.h>

#include "common/lm/model_config.hpp"
#include "torch_llama/training/rope.hpp"

namespace llama {
namespace {

using nlohmann::json;

std::string read_family(const lm::ModelConfig& config) {
  const json type = config.get("model_type");
  config.expect(type == "llama" || type == "qwen2", "model_type", R"("llama" or "qwen2")");
  std::string family = type == "llama" ? "Llama" : "Qwen2";
  config.only("architectures", json::array({family + "ForCausalLM"}));
  return family;
}

void refuse_variants(const lm::ModelConfig& config) {
  config.expect(!config.has("quantization_config"), "quantization_config",
                "left out: start from the model that is not quantized");
  config.expect(!config.has("auto_map"), "auto_map",
                "left out, since a folder's own Python code is not run");
  config.only("hidden_act", "silu");
  config.only("attention_dropout", 0);
  config.only("is_causal", true);
  config.only("use_sliding_window", false);
  for (const json& type : config.get("layer_types")) {
    config.expect(type == "full_attention", "layer_types", R"("full_attention" in every layer)");
  }
}

void read_heads(const lm::ModelConfig& config, Architecture& sizes) {
  sizes.heads = config.size("num_attention_heads");
  sizes.key_value_heads = config.size("num_key_value_heads", sizes.heads);
  config.expect(sizes.heads % sizes.key_value_heads == 0, "num_key_value_heads",
                fmt::format("a divisor of num_attention_heads, {}", sizes.heads));
  config.expect(config.has("head_dim") || sizes.width % (2 * sizes.heads) == 0,
                "num_attention_heads",
                fmt::format("a number that splits hidden_size, {}, into even parts", sizes.width));
  sizes.head_width = config.size("head_dim", sizes.width / sizes.heads);
  config.expect(sizes.head_width % 2 == 0, "head_dim", "even, since RoPE turns pairs");
}

/// Early Llamas have -1, which PyTorch counts from the end.
std::int64_t read_padding_token(const lm::ModelConfig& config, std::int64_t vocabulary) {
  const json token = config.get("pad_token_id");
  if (token.is_null()) return -1;
  config.expect(token.is_number_integer() && token >= -vocabulary && token < vocabulary,
                "pad_token_id", fmt::format("a token below vocab_size, {}", vocabulary));
  return (token.get<std::int64_t>() + vocabulary) % vocabulary;
}

}  // namespace

Architecture read_architecture(const std::filesystem::path& folder) {
  const lm::ModelConfig config(folder);
  Architecture sizes{.family = read_family(config)};
  refuse_variants(config);

  const bool qwen2 = sizes.family == "Qwen2";
  sizes.vocabulary = config.size("vocab_size");
  sizes.positions = config.size("max_position_embeddings", qwen2 ? 32'768 : 2048);
  sizes.layers = config.size("num_hidden_layers", std::nullopt, 10'000);
  sizes.width = config.size("hidden_size");
  sizes.inner_width = config.size("intermediate_size");
  read_heads(config, sizes);
  // Qwen2's biases are not options.
  sizes.qkv_bias = qwen2 || config.flag("attention_bias");
  sizes.output_bias = !qwen2 && config.flag("attention_bias");
  sizes.mlp_bias = !qwen2 && config.flag("mlp_bias");
  sizes.tied = config.flag("tie_word_embeddings");
  sizes.padding_token = read_padding_token(config, sizes.vocabulary);
  sizes.epsilon = config.positive("rms_norm_eps", 1e-6);
  sizes.rope_frequencies = read_rope_frequencies(config, sizes.head_width);
  return sizes;
}

}  // namespace llama
