#include "common/lm/corpus.hpp"

#include <fmt/core.h>

#include <set>
#include <zerort/safetensors.hpp>

#include "common/lm/files.hpp"

namespace lm {
namespace {

/// Output `index` of the SplitMix64 generator, which needs none of the outputs before it.
std::uint64_t split_mix(std::uint64_t seed, std::uint64_t index) {
  std::uint64_t bits = seed + (index + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

void append_bytes(const std::filesystem::path& file, std::vector<Token>& tokens) {
  for (const char byte : read_file(file)) tokens.push_back(static_cast<unsigned char>(byte));
}

}  // namespace

Corpus Corpus::from_text(const std::filesystem::path& file) {
  Corpus corpus;
  corpus.name_ = file;
  append_bytes(file, corpus.tokens_);
  return corpus;
}

Corpus Corpus::from_project() {
  const std::filesystem::path root = LM_PROJECT_DIR;
  std::set<std::filesystem::path> files;  // Sorted, since a folder lists its files in any order.
  for (const char* folder : {"docs", "include", "base", "memory", "comm", "optimizer", "runtime"}) {
    std::error_code absent;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(root / folder, absent)) {
      const auto kind = entry.path().extension();
      if (kind == ".md" || kind == ".hpp" || kind == ".cpp") files.insert(entry.path());
    }
  }
  if (files.empty()) {
    throw zerort::InputError(fmt::format(
        "the default text is zerort's source, which is no longer in {}; name a file with --data",
        root.string()));
  }
  Corpus corpus;
  corpus.name_ = "zerort's own text";
  for (const auto& file : files) append_bytes(file, corpus.tokens_);
  return corpus;
}

Corpus Corpus::from_tokens(const std::filesystem::path& file) {
  if (file.extension() == ".txt") {
    throw zerort::InputError(fmt::format(
        "--tokens {} is a text; scripts/prepare_model.py turns it into tokens", file.string()));
  }
  const zerort::SafetensorsReader reader(file);
  const zerort::TensorInfo* tensor = reader.find("tokens");
  if (!tensor || tensor->type != zerort::DType::i32) {
    throw zerort::InputError(fmt::format(
        "{} has no int32 tensor named \"tokens\"; scripts/prepare_model.py makes such a file",
        file.string()));
  }
  Corpus corpus;
  corpus.name_ = file;
  corpus.tokens_.resize(static_cast<std::size_t>(tensor->shape.elements()));
  reader.read("tokens", corpus.tokens_);
  return corpus;
}

void Corpus::check(std::int64_t length, std::int64_t vocabulary) const {
  if (tokens_.empty()) throw zerort::InputError(name_ + " is empty");
  if (std::ssize(tokens_) <= length) {
    throw zerort::InputError(
        fmt::format("{} is too short: it has {} tokens, and a context of {} needs at least {}",
                    name_, tokens_.size(), length, length + 1));
  }
  for (const Token token : tokens_) {
    if (token >= 0 && token < vocabulary) continue;
    throw zerort::InputError(fmt::format("{} holds the token {}, but the model's are 0 to {}",
                                         name_, token, vocabulary - 1));
  }
}

Batch Corpus::batch(std::int64_t first, std::int64_t sequences, std::int64_t length,
                    std::uint64_t seed) const {
  const std::uint64_t starts = std::ssize(tokens_) - length;
  Batch batch{.length = length};
  for (std::int64_t index = 0; index < sequences; ++index) {
    const Token* start = &tokens_[split_mix(seed, first + index) % starts];
    batch.inputs.insert(batch.inputs.end(), start, start + length);
    batch.targets.insert(batch.targets.end(), start + 1, start + 1 + length);
  }
  return batch;
}

}  // namespace lm
