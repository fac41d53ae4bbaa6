#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "common/lm/model_folder.hpp"
#include "gpt/training/architecture.hpp"

namespace gpt {

/// A Hugging Face GPT-2 folder: config.json, and model.safetensors or its shards.
class Pretrained {
 public:
  /// Throws InputError, naming the key or the tensor, unless the folder holds a whole GPT-2.
  explicit Pretrained(const std::filesystem::path& folder);

  const Architecture& architecture() const { return architecture_; }
  /// One of Architecture::tensors(), whole.
  void read(const std::string& name, std::span<float> values) const;

 private:
  std::string name_in_file(const std::string& name) const;

  Architecture architecture_;
  lm::ModelWeights weights_;
};

}  // namespace gpt
