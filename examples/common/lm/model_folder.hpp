// The weights and the tokenizer of a Hugging Face folder.
#pragma once

#include <filesystem>
#include <string>
#include <zerort/safetensors.hpp>

#include "common/lm/files.hpp"

namespace lm {

/// The folder's model.safetensors, or its shards.
class ModelWeights {
 public:
  explicit ModelWeights(const std::filesystem::path& folder);

  const zerort::SafetensorsReader& reader() const { return reader_; }
  /// Throws InputError, naming the tensor, unless it has this shape and a floating-point type.
  void check(const std::string& name, const zerort::Shape& shape) const;
  [[noreturn]] void refuse(const std::string& name, const std::string& fault) const;

 private:
  std::filesystem::path file_;
  zerort::SafetensorsReader reader_;
};

/// Whichever files of a tokenizer and its chat template the folder has.
Files tokenizer_files(const std::filesystem::path& folder);
/// Those, and the folder's configs, for a copy of the model whose weights have this type.
Files model_files(const std::filesystem::path& folder, zerort::DType type);

}  // namespace lm
