// Strict JSON, in and out. Only json_text.cpp includes the JSON library.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace zerort::cfg {

/// `text` as a JSON string.
std::string json_string(std::string_view text);

/// What a JSON string's escapes, such as `\n` or `\u00e9`, stand for. Empty if one is malformed.
std::optional<std::string> json_unescaped(std::string_view escapes);

struct JsonLeaf {
  std::string path;  ///< Dotted.
  std::string json;
};

/// An indented document that holds each leaf at its path, in the order given.
std::string json_document(const std::vector<JsonLeaf>& leaves);

}  // namespace zerort::cfg
