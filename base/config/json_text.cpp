#include "base/config/json_text.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace zerort::cfg {

using Json = nlohmann::ordered_json;

std::string json_string(std::string_view text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::optional<std::string> json_unescaped(std::string_view escapes) {
  const Json parsed = Json::parse('"' + std::string(escapes) + '"', nullptr, false);
  if (!parsed.is_string()) return std::nullopt;
  return parsed.get<std::string>();
}

std::string json_document(const std::vector<JsonLeaf>& leaves) {
  Json document = Json::object();
  for (const JsonLeaf& leaf : leaves) {
    std::string pointer = '/' + leaf.path;
    std::ranges::replace(pointer, '.', '/');
    document[Json::json_pointer(pointer)] = Json::parse(leaf.json);
  }
  return document.dump(2) + '\n';
}

}  // namespace zerort::cfg
