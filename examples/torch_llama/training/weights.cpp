#include "torch_llama/training/weights.hpp"

#include <algorithm>
#include <bit>
#include <set>
#include <string>
#include <vector>

#include "common/lm/model_folder.hpp"

namespace llama {
namespace {

constexpr const char* kHead = "lm_head.weight";

/// Some folders hold a tied table under both names. A head that differs was trained untied.
void check_tied_head(const lm::ModelWeights& weights, const Architecture& sizes) {
  weights.check(kHead, {sizes.vocabulary, sizes.width});
  std::vector<float> head(static_cast<std::size_t>(sizes.width));
  std::vector<float> embedding(head.size());
  for (std::int64_t token = 0; token < sizes.vocabulary; ++token) {
    weights.reader().read(kHead, head, token * sizes.width);
    weights.reader().read("model.embed_tokens.weight", embedding, token * sizes.width);
    if (head == embedding) continue;
    weights.refuse(kHead,
                   "differs from model.embed_tokens.weight, to which config.json ties it; set "
                   "tie_word_embeddings to false");
  }
}

}  // namespace

zerort::SafetensorsReader open_weights(const std::filesystem::path& folder,
                                       const Architecture& architecture) {
  const lm::ModelWeights weights(folder);
  std::set<std::string> used;
  for (const zerort::TensorInfo& tensor : architecture.tensors()) {
    weights.check(tensor.name, tensor.shape);
    used.insert(tensor.name);
  }
  for (const std::string& name : weights.reader().names()) {
    // Early versions of transformers saved RoPE's frequencies, which follow from config.json.
    if (used.contains(name) || name.ends_with("rotary_emb.inv_freq")) continue;
    if (name != kHead) weights.refuse(name, "is no part of the model that config.json describes");
    check_tied_head(weights, architecture);
  }
  return weights.reader();
}

std::uint32_t fingerprint(const zerort::SafetensorsReader& weights,
                          const Architecture& architecture) {
  constexpr std::int64_t kValuesOfEach = 64;
  std::uint32_t hash = 0;
  for (const zerort::TensorInfo& tensor : architecture.tensors()) {
    const std::int64_t elements = tensor.shape.elements();
    std::vector<float> values(static_cast<std::size_t>(std::min(elements, kValuesOfEach)));
    weights.read(tensor.name, values, elements - std::ssize(values));
    // BF16's low bits are zeros, which the rotation fills.
    for (float value : values) hash = std::rotl(hash, 5) + std::bit_cast<std::uint32_t>(value);
  }
  return hash;
}

}  // namespace llama
