#include "torch_llama/training/rope.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <string>

namespace llama {
namespace {

/// What a frequency is multiplied by, to stretch the context that the model was first trained on.
using Scaling = std::function<double(double frequency)>;

/// Pairs that turn often within the original context keep their frequency, those that turn seldom
/// are slowed by `factor`, and those between get a blend.
Scaling read_llama3_scaling(const lm::ModelConfig& rope) {
  const double factor = rope.positive("factor");
  const double seldom = rope.positive("low_freq_factor");
  const double often = rope.positive("high_freq_factor");
  rope.expect(often > seldom, "high_freq_factor", "above low_freq_factor");
  const auto original = static_cast<double>(rope.size("original_max_position_embeddings"));
  return [=](double frequency) {
    const double turns = original * frequency / (2 * std::numbers::pi);
    return std::lerp(1 / factor, 1.0, std::clamp((turns - seldom) / (often - seldom), 0.0, 1.0));
  };
}

Scaling read_scaling(const lm::ModelConfig& rope) {
  const auto only_keys = [&](std::vector<std::string> keys) {
    keys.insert(keys.end(), {"rope_type", "type", "rope_theta", "partial_rotary_factor"});
    rope.only_keys(keys);
  };
  // "type" is the older name of the key.
  const char* key = rope.has("rope_type") ? "rope_type" : "type";
  const nlohmann::json type = rope.get(key, "default");
  rope.expect(type == "default" || type == "linear" || type == "llama3", key,
              R"("default", "linear" or "llama3")");
  rope.only("type", type);
  rope.only("partial_rotary_factor", 1);
  if (type == "llama3") {
    only_keys(
        {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"});
    return read_llama3_scaling(rope);
  }
  if (type == "linear") {
    only_keys({"factor"});
    return [factor = rope.positive("factor")](double) { return 1 / factor; };
  }
  only_keys({});
  return [](double) { return 1.0; };
}

std::vector<float> frequencies_from(const lm::ModelConfig& config, const std::string& block,
                                    std::int64_t head_width) {
  const lm::ModelConfig rope = config.block(block);
  const Scaling scaling = read_scaling(rope);
  const double theta = rope.positive("rope_theta", config.positive("rope_theta", 10'000));
  config.expect(config.get("rope_theta", theta) == theta, "rope_theta",
                "left out, or the same as " + block + ".rope_theta");

  std::vector<float> frequencies;
  for (std::int64_t element = 0; element < head_width; element += 2) {
    const double plain =
        std::pow(theta, -static_cast<double>(element) / static_cast<double>(head_width));
    frequencies.push_back(static_cast<float>(plain * scaling(plain)));
  }
  return frequencies;
}

}  // namespace

std::vector<float> read_rope_frequencies(const lm::ModelConfig& config, std::int64_t head_width) {
  config.only("partial_rotary_factor", 1);
  config.only("rope_interleaved", false);
  if (!config.has("rope_parameters")) return frequencies_from(config, "rope_scaling", head_width);

  std::vector<float> frequencies = frequencies_from(config, "rope_parameters", head_width);
  config.expect(!config.has("rope_scaling") ||
                    frequencies_from(config, "rope_scaling", head_width) == frequencies,
                "rope_scaling", "left out, or say what rope_parameters does");
  return frequencies;
}

}  // namespace llama
