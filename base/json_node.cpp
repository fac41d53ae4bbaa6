#include "base/json_node.hpp"

#include <nlohmann/json.hpp>
#include <utility>

#include "base/fail.hpp"

namespace zerort {
namespace {

const nlohmann::json& node_value(const void* value) {
  return *static_cast<const nlohmann::json*>(value);
}

/// Deep nesting costs far more memory than its text has bytes, so it is refused before parsing.
bool nests_too_deeply(std::string_view text) {
  constexpr int kDeepest = 16;
  int depth = 0;
  bool quoted = false;
  for (std::size_t i = 0; i < text.size() && depth <= kDeepest; ++i) {
    if (text[i] == '"') quoted = !quoted;
    if (quoted && text[i] == '\\') {
      ++i;
    } else if (!quoted) {
      if (text[i] == '[' || text[i] == '{') ++depth;
      if (text[i] == ']' || text[i] == '}') --depth;
    }
  }
  return depth > kDeepest;
}

/// Searched for only when there is an error to report, so that nodes need not carry it.
std::optional<std::string> way_to(const nlohmann::json& target, const nlohmann::json& from) {
  if (&from == &target) return "";
  if (!from.is_structured()) return std::nullopt;
  for (const auto& child : from.items()) {
    if (const auto rest = way_to(target, child.value())) {
      return rest->empty() ? child.key() : child.key() + "." + *rest;
    }
  }
  return std::nullopt;
}

}  // namespace

struct JsonNode::Document {
  nlohmann::json root;
  std::string origin;
};

JsonNode::JsonNode(std::shared_ptr<const Document> document, const void* value,
                   std::string_view key)
    : document_(std::move(document)), value_(value), key_(key) {}

JsonNode JsonNode::parse(std::string_view text, std::string origin) {
  if (nests_too_deeply(text)) fail("{}: its JSON is nested too deeply", origin);
  try {
    nlohmann::json root = nlohmann::json::parse(text);
    const auto document =
        std::make_shared<const Document>(Document{std::move(root), std::move(origin)});
    return {document, &document->root, ""};
  } catch (const nlohmann::json::parse_error& error) {
    fail("{}: its JSON is malformed at byte {}", origin, error.byte);
  } catch (const nlohmann::json::out_of_range&) {
    fail("{}: its JSON has a number that is out of range", origin);
  }
}

JsonNode JsonNode::operator[](std::string_view key) const {
  if (auto member = find(key)) return std::move(*member);
  refuse(fmt::format("has no \"{}\"", key));
}

std::optional<JsonNode> JsonNode::find(std::string_view key) const {
  const auto& value = node_value(value_);
  if (!value.is_object()) refuse("must be an object");
  const auto member = value.find(std::string(key));
  if (member == value.end()) return std::nullopt;
  return JsonNode(document_, &*member, member.key());
}

std::vector<JsonNode> JsonNode::members() const {
  const auto& value = node_value(value_);
  if (!value.is_object()) refuse("must be an object");
  std::vector<JsonNode> members;
  for (auto member = value.begin(); member != value.end(); ++member) {
    members.push_back({document_, &*member, member.key()});
  }
  return members;
}

std::vector<JsonNode> JsonNode::items() const {
  const auto& value = node_value(value_);
  if (!value.is_array()) refuse("must be an array");
  std::vector<JsonNode> items;
  for (const auto& item : value) items.push_back({document_, &item, ""});
  return items;
}

const std::string& JsonNode::text() const {
  const auto& value = node_value(value_);
  if (!value.is_string()) refuse("must be a string");
  return value.get_ref<const std::string&>();
}

std::int64_t JsonNode::count() const {
  const auto& value = node_value(value_);
  if (!value.is_number_unsigned() || value.get<std::uint64_t>() >= std::uint64_t{1} << 62) {
    refuse("must be a whole number from 0 to 2^62");
  }
  return value.get<std::int64_t>();
}

double JsonNode::number() const {
  const auto& value = node_value(value_);
  if (!value.is_number()) refuse("must be a number");
  return value.get<double>();
}

Shape JsonNode::shape() const {
  std::vector<std::int64_t> extents;
  for (const JsonNode& extent : items()) extents.push_back(extent.count());
  try {
    return Shape(extents);
  } catch (const InputError& error) {
    refuse(fmt::format("is unusable: {}", error.what()));
  }
}

void JsonNode::refuse(std::string_view complaint) const {
  const std::string way = way_to(node_value(value_), document_->root).value_or("");
  fail("{}: {} {}", document_->origin, way.empty() ? "its JSON" : way, complaint);
}

std::string json_string(std::string_view text) {
  try {
    return nlohmann::json(text).dump();
  } catch (const nlohmann::json::type_error&) {
    fail("the name \"{}\" is not UTF-8", text);
  }
}

}  // namespace zerort
