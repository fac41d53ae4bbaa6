#include "gpt/training/vocabulary.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "common/lm/json_file.hpp"

namespace gpt {
namespace {

/// GPT-2's files spell each byte as a visible character, here in UTF-8: its own in Latin-1 if that
/// is visible, and otherwise the next from U+0100 on.
std::array<std::string, kBytes> byte_spellings() {
  std::array<std::string, kBytes> spellings;
  int next_spare = 0x100;
  for (int byte = 0; byte < kBytes; ++byte) {
    const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    const int code = visible ? byte : next_spare++;
    if (code >= 0x80) spellings[byte] += static_cast<char>(0xC0 | (code >> 6));
    spellings[byte] += static_cast<char>(code >= 0x80 ? 0x80 | (code & 0x3F) : code);
  }
  return spellings;
}

}  // namespace

Vocabulary::Vocabulary() {
  Token token = 0;
  for (const std::string& spelling : byte_spellings()) spellings_[token++] = spelling;
}

Vocabulary::Vocabulary(const std::filesystem::path& folder) {
  const bool alone = exists(folder / "vocab.json");
  const auto file = folder / (alone ? "vocab.json" : "tokenizer.json");
  if (!exists(file)) return;
  try {
    const nlohmann::json contents = lm::read_json_object(file);
    for (const auto& entry : (alone ? contents : contents.at("model").at("vocab")).items()) {
      spellings_[entry.value().get<Token>()] = entry.key();
    }
  } catch (const nlohmann::json::exception& error) {
    throw zerort::InputError(file.string() + " is not a GPT-2 vocabulary: " + error.what());
  }
}

std::string Vocabulary::decode(std::span<const Token> tokens) const {
  std::string spelt;
  for (const Token token : tokens) {
    const auto known = spellings_.find(token);
    spelt += known != spellings_.end() ? known->second : fmt::format("<{}>", token);
  }
  const auto bytes = byte_spellings();
  std::string text;
  for (std::string_view rest = spelt; !rest.empty();) {
    const auto byte = std::find_if(bytes.begin(), bytes.end(),
                                   [&](const std::string& one) { return rest.starts_with(one); });
    text += byte != bytes.end() ? static_cast<char>(byte - bytes.begin()) : rest.front();
    rest.remove_prefix(byte != bytes.end() ? byte->size() : 1);
  }
  return text;
}

std::string Vocabulary::to_json() const {
  nlohmann::json all = nlohmann::json::object();
  for (const auto& [token, spelling] : spellings_) all[spelling] = token;
  return all.dump();
}

}  // namespace gpt
