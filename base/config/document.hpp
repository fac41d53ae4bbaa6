// The syntax of a config. DeepSpeed reads Hjson, and our errors name lines; a JSON library offers
// neither.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace zerort::cfg {

inline constexpr std::size_t kMaxDocumentBytes = std::size_t{1} << 20;
inline constexpr int kMaxDocumentDepth = 64;

struct Node {
  /// A word is a number, true, false or any other text without quotes.
  enum class Kind : std::uint8_t { null, word, string, array, object };

  Kind kind = Kind::null;
  std::string text;
  std::vector<Node> children;
  std::string name;  ///< Of an object's member.
  int line = 1;

  bool is_scalar() const { return kind == Kind::word || kind == Kind::string; }
  /// As an error shows it.
  std::string to_string() const;
};

/// The object that a file holds. Throws InputError, naming `origin` and the line.
Node parse_document(std::string_view bytes, std::string_view origin);

/// One value of any kind, as given to Config::set.
Node parse_value(std::string_view text, std::string_view origin);

}  // namespace zerort::cfg
