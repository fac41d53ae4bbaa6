// The training data, and the batches that are drawn from it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace lm {

using Token = std::int32_t;

/// Sequences of equal length, one after the other. Each target is the token after its input.
struct Batch {
  std::int64_t length = 0;
  std::vector<Token> inputs;
  std::vector<Token> targets;
};

/// Throws InputError, naming the file, for data that cannot be trained on.
class Corpus {
 public:
  /// Any file, a token for each byte.
  static Corpus from_text(const std::filesystem::path& file);
  /// zerort's own pages and sources, from the checkout that this program was built in.
  static Corpus from_project();
  /// A safetensors file that holds the int32 vector "tokens".
  static Corpus from_tokens(const std::filesystem::path& file);

  /// Throws unless there is a sequence of this length, and every token is in the vocabulary.
  void check(std::int64_t length, std::int64_t vocabulary) const;

  /// A run's sequences from the one numbered `first` on. Each depends on its number and the seed
  /// alone, so every rank count, micro-batch size and resumed run sees the same data.
  Batch batch(std::int64_t first, std::int64_t sequences, std::int64_t length,
              std::uint64_t seed) const;

  const std::string& name() const { return name_; }
  std::span<const Token> tokens() const { return tokens_; }

 private:
  std::string name_;
  std::vector<Token> tokens_;
};

}  // namespace lm
