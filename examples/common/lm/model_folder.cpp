#include "common/lm/model_folder.hpp"

#include <fmt/core.h>

#include "common/lm/json_file.hpp"

namespace lm {
namespace {

using zerort::DType;

std::filesystem::path find_weights(const std::filesystem::path& folder) {
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    if (exists(folder / name)) return folder / name;
  }
  throw zerort::InputError(folder.string() +
                           " has neither model.safetensors nor model.safetensors.index.json; "
                           "transformers' save_pretrained() converts other formats");
}

const char* torch_name_of(DType type) {
  if (type == DType::f32) return "float32";
  return type == DType::bf16 ? "bfloat16" : "float16";
}

}  // namespace

ModelWeights::ModelWeights(const std::filesystem::path& folder)
    : file_(find_weights(folder)), reader_(file_) {}

void ModelWeights::check(const std::string& name, const zerort::Shape& shape) const {
  const zerort::TensorInfo* found = reader_.find(name);
  if (!found) refuse(name, "is missing");
  if (found->type != DType::f32 && found->type != DType::bf16 && found->type != DType::f16) {
    refuse(name, fmt::format("is {}; it must be fp32, bf16 or fp16", name_of(found->type)));
  }
  if (found->shape != shape) {
    refuse(name, fmt::format("is {}; config.json makes it {}", found->shape.to_string(),
                             shape.to_string()));
  }
}

void ModelWeights::refuse(const std::string& name, const std::string& fault) const {
  throw zerort::InputError(fmt::format("{}: {} {}", file_.string(), name, fault));
}

Files tokenizer_files(const std::filesystem::path& folder) {
  Files files;
  for (const char* name :
       {"added_tokens.json", "chat_template.jinja", "merges.txt", "special_tokens_map.json",
        "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json"}) {
    if (exists(folder / name)) files[name] = read_file(folder / name);
  }
  return files;
}

Files model_files(const std::filesystem::path& folder, DType type) {
  nlohmann::json config = read_json_object(folder / "config.json");
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (config.contains(key)) config[key] = torch_name_of(type);
  }
  Files files = tokenizer_files(folder);
  files["config.json"] = config.dump(2) + "\n";
  const std::string generation = "generation_config.json";
  if (exists(folder / generation)) files[generation] = read_file(folder / generation);
  return files;
}

}  // namespace lm
