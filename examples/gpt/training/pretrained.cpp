#include "gpt/training/pretrained.hpp"

#include <fmt/core.h>

#include <string_view>

#include "gpt/training/json_file.hpp"

namespace gpt {
namespace {

/// A key that config.json leaves out has the default of transformers' GPT2Config.
Architecture read_architecture(const std::filesystem::path& file) {
  using nlohmann::json;
  const json config = read_json_object(file);
  const auto get = [&](const char* key, const json& usual) {
    return config.contains(key) && !config[key].is_null() ? config[key] : usual;
  };
  const auto expect = [&](bool holds, const char* key, const std::string& right) {
    if (holds) return;
    throw zerort::InputError(fmt::format("{}: {} is {}; it must be {}", file.string(), key,
                                         get(key, nullptr).dump(), right));
  };
  const auto only = [&](const char* key, const json& value) {
    expect(get(key, value) == value, key, value.dump());
  };
  const auto size = [&](const char* key, std::int64_t usual, std::int64_t most = 1 << 24) {
    const json value = get(key, usual);
    expect(value.is_number_integer() && value >= 1 && value <= most, key,
           fmt::format("a whole number from 1 to {}", most));
    return value.get<std::int64_t>();
  };

  only("model_type", "gpt2");
  only("activation_function", "gelu_new");
  only("tie_word_embeddings", true);
  only("scale_attn_weights", true);
  only("scale_attn_by_inverse_layer_idx", false);
  only("add_cross_attention", false);
  const json epsilon = get("layer_norm_epsilon", 1e-5);
  expect(epsilon.is_number() && epsilon > 0, "layer_norm_epsilon", "a positive number");
  const std::int64_t width = size("n_embd", 768);
  return {.vocabulary = size("vocab_size", 50257),
          .positions = size("n_positions", 1024),
          .layers = size("n_layer", 12, 10'000),
          .heads = size("n_head", 12),
          .width = width,
          .inner_width = size("n_inner", 4 * width, 1 << 26),
          .epsilon = epsilon.get<double>()};
}

std::filesystem::path weights_file(const std::filesystem::path& folder) {
  const auto whole = folder / "model.safetensors";
  const auto index = folder / "model.safetensors.index.json";
  return !exists(whole) && exists(index) ? index : whole;
}

}  // namespace

Pretrained::Pretrained(const std::filesystem::path& folder)
    : architecture_(read_architecture(folder / "config.json")),
      file_(weights_file(folder)),
      weights_(file_) {
  for (const zerort::TensorInfo& tensor : architecture_.tensors()) check(tensor);
}

void Pretrained::read(const std::string& name, std::span<float> values) const {
  weights_.read(name_in_file(name), values);
}

/// A model that was saved without its head, as openai-community/gpt2 was, has no prefix.
std::string Pretrained::name_in_file(const std::string& name) const {
  constexpr std::string_view kPrefix = "transformer.";
  return weights_.find("wte.weight") ? name.substr(kPrefix.size()) : name;
}

void Pretrained::check(const zerort::TensorInfo& expected) const {
  using zerort::DType;
  const std::string name = name_in_file(expected.name);
  const auto fail = [&](const std::string& fault) {
    throw zerort::InputError(fmt::format("{}: {} {}", file_.string(), name, fault));
  };
  const zerort::TensorInfo* found = weights_.find(name);
  if (!found) return fail("is missing, or is not fp32, bf16 or fp16");
  if (found->type != DType::f32 && found->type != DType::bf16 && found->type != DType::f16) {
    fail(fmt::format("is {}; it must be fp32, bf16 or fp16", name_of(found->type)));
  }
  if (found->shape != expected.shape) {
    fail(fmt::format("is {}; config.json makes it {}", found->shape.to_string(),
                     expected.shape.to_string()));
  }
}

}  // namespace gpt
