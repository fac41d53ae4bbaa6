#include "gpt/training/export.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <optional>
#include <zerort/safetensors.hpp>

#include "gpt/training/json_file.hpp"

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
void describe_new_model(const Job& job, const std::filesystem::path& folder) {
  write_file(folder / "config.json", describe(job.architecture).dump(2) + "\n");
  write_file(folder / "vocab.json", job.vocabulary.to_json());
  write_file(folder / "merges.txt", "#version: 0.2\n");
}

void describe_fine_tuned_model(const std::filesystem::path& source,
                               const std::filesystem::path& folder) {
  nlohmann::json config = read_json_object(source / "config.json");
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (config.contains(key)) config[key] = "float32";
  }
  write_file(folder / "config.json", config.dump(2) + "\n");
  for (const char* name : {"generation_config.json", "merges.txt", "special_tokens_map.json",
                           "tokenizer.json", "tokenizer_config.json", "vocab.json"}) {
    if (exists(source / name)) write_file(folder / name, read_file(source / name));
  }
}

}  // namespace

void make_export_folder(const Options& options) {
  if (options.export_folder.empty()) return;
  std::error_code error;
  std::filesystem::create_directories(options.export_folder, error);
  if (!error && access(options.export_folder.c_str(), W_OK) != 0) {
    error.assign(errno, std::generic_category());
  }
  if (!error) return;
  throw zerort::InputError(
      fmt::format("cannot export to {}: {}", options.export_folder, error.message()));
}

void export_model(const zerort::World& world, const Job& job, Network& network) {
  const std::filesystem::path folder = job.options.export_folder;
  if (folder.empty()) return;

  const std::vector<zerort::TensorInfo> tensors = job.architecture.tensors();
  std::optional<zerort::SafetensorsWriter> writer;
  if (world.rank() == 0) writer.emplace(folder / "model.safetensors", tensors);
  for (const zerort::TensorInfo& tensor : tensors) {
    std::vector<float> values(static_cast<std::size_t>(tensor.shape.elements()));
    network.read(tensor.name, zerort::Field::master, values);
    if (writer) writer->write(values);
  }
  if (!writer) return;

  writer->finish();
  if (job.options.model.empty()) {
    describe_new_model(job, folder);
  } else {
    describe_fine_tuned_model(job.options.model, folder);
  }
  fmt::print("Exported the model to {}\n", folder.string());
}

}  // namespace gpt
