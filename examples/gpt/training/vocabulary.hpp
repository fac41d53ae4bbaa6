#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <unordered_map>

#include "gpt/training/architecture.hpp"

namespace gpt {

/// The text that each token stands for.
class Vocabulary {
 public:
  /// A token for each byte.
  Vocabulary();
  /// From a Hugging Face folder's vocab.json or tokenizer.json. With neither, no token is known.
  explicit Vocabulary(const std::filesystem::path& folder);

  /// A token that is not known shows as its number.
  std::string decode(std::span<const Token> tokens) const;
  /// As a vocab.json.
  std::string to_json() const;

 private:
  std::unordered_map<Token, std::string> spellings_;
};

}  // namespace gpt
