#include "gpt/training/export.hpp"

#include <nlohmann/json.hpp>

#include "common/lm/model_folder.hpp"

namespace gpt {
namespace {

nlohmann::json describe(const Architecture& architecture) {
  return {{"model_type", "gpt2"},
          {"architectures", {"GPT2LMHeadModel"}},
          {"vocab_size", architecture.vocabulary},
          {"n_positions", architecture.positions},
          {"n_layer", architecture.layers},
          {"n_head", architecture.heads},
          {"n_embd", architecture.width},
          {"n_inner", architecture.inner_width},
          {"layer_norm_epsilon", architecture.epsilon},
          {"activation_function", "gelu_new"},
          {"bos_token_id", nullptr},
          {"eos_token_id", nullptr}};
}

/// A model that reads bytes gets GPT-2's tokenizer with no merges.
lm::Files describe_new_model(const Job& job) {
  return {{"config.json", describe(job.architecture).dump(2) + "\n"},
          {"vocab.json", job.vocabulary.to_json()},
          {"merges.txt", "#version: 0.2\n"}};
}

}  // namespace

lm::Export describe_export(const Job& job) {
  const lm::Options& options = job.options;
  if (options.export_folder.empty()) return {};
  return {.folder = options.export_folder,
          .files = options.model.empty() ? describe_new_model(job)
                                         : lm::model_files(options.model, zerort::DType::f32),
          .tensors = job.architecture.tensors()};
}

}  // namespace gpt
