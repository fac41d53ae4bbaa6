// The JSON Schema and the reference page, both from the table of keys.
#include <fmt/format.h>

#include <algorithm>

#include "base/config/keys.hpp"
#include "base/config/text.hpp"
#include "base/json.hpp"
#include "cli/commands.hpp"

namespace zerort::cli {
namespace {

using cfg::Fate;
using cfg::Key;
using Kind = cfg::Type::Kind;

/// The rows that share `first`'s path and fate; none unless `first` is the first of them.
std::vector<const Key*> rows_led_by(const Key& first) {
  std::vector<const Key*> rows;
  for (const Key& key : cfg::all_keys()) {
    if (key.path == first.path && key.fate == first.fate) rows.push_back(&key);
  }
  if (rows.front() != &first) rows.clear();
  return rows;
}

/// Such as "`1e-3` (Adam, AdamW); `1e-2` (Adagrad)".
std::string defaults_of(const std::vector<const Key*>& rows) {
  std::vector<std::string> defaults;
  for (const Key* key : rows) {
    std::string text = key->required ? "required" : "none";
    if (!key->fallback.empty()) text = fmt::format("`{}`", key->fallback);
    if (!key->follows.empty()) {
      text = fmt::format("as `{}`", key->follows.substr(key->follows.rfind('.') + 1));
    }
    if (!key->only.path.empty()) {
      text += fmt::format(" ({})", fmt::join(cfg::words_of(key->only.values), ", "));
    }
    defaults.push_back(std::move(text));
  }
  return fmt::format("{}", fmt::join(defaults, "; "));
}

std::string meaning_of(const Key& key) {
  if (key.fate == Fate::no_effect) return fmt::format("No effect in zerort: {}.", key.help);
  if (key.fate == Fate::warned) return fmt::format("Ignored, with a warning: {}.", key.help);
  if (key.fate == Fate::refused) return fmt::format("Refused by zerort: {}.", key.help);
  if (key.needs.path.empty()) return std::string(key.help);
  return fmt::format("{} Only where {}.", key.help, key.needs.describe());
}

Json usual_schema(const cfg::Type& type) {
  if (type.kind == Kind::flag) return {{"type", "boolean"}};
  if (type.kind == Kind::choice) return {{"enum", cfg::words_of(type.choices)}};
  if (type.kind == Kind::bytes || type.kind == Kind::text) return {{"type", "string"}};
  const auto bound = [](double value) { return Json::parse(fmt::to_string(value)); };  // Not "1.0".
  Json number{{"type", type.kind == Kind::integer ? "integer" : "number"},
              {type.excludes_low ? "exclusiveMinimum" : "minimum", bound(type.low)}};
  if (type.high != cfg::Type::kUnbounded) {
    number[type.excludes_high ? "exclusiveMaximum" : "maximum"] = bound(type.high);
  }
  if (type.kind != Kind::betas) return number;
  return {{"type", "array"}, {"items", number}, {"minItems", 2}, {"maxItems", 2}};
}

/// Editors offer the usual spelling, and allow the others that files use.
Json forms_schema(const cfg::Type& type) {
  const Json usual = usual_schema(type);
  const std::string name = usual.value("type", "string");
  const bool quotable = name != "string" && name != "array";
  Json forms{usual, {{"$ref", quotable ? "#/definitions/quoted" : "#/definitions/unset"}}};
  if (quotable && !type.choices.empty()) forms.push_back({{"enum", cfg::words_of(type.choices)}});
  return forms;
}

Json& schema_of(Json& root, std::string_view path) {
  if (path.ends_with(".*")) path.remove_suffix(2);
  std::string nested = "properties.";
  for (const char c : path) nested += c == '.' ? std::string(".properties.") : std::string(1, c);
  return at_path(root, nested);
}

void print_honoured_keys() {
  std::string_view section = "?";
  const auto section_of = [](const Key& key) {
    const std::size_t dot = key.path.find('.');
    return key.path.substr(0, dot == std::string_view::npos ? 0 : dot);
  };
  std::vector<const Key*> keys;
  for (const bool top_level : {true, false}) {
    for (const Key& key : cfg::all_keys()) {
      if (key.fate != Fate::honoured || section_of(key).empty() != top_level) continue;
      if (!rows_led_by(key).empty()) keys.push_back(&key);
    }
  }
  for (const Key* key : keys) {
    if (section_of(*key) != section) {
      section = section_of(*key);
      fmt::print("\n## {}\n\n| key | values | default | meaning |\n|---|---|---|---|\n",
                 section.empty() ? "Top level" : fmt::format("`{}`", section));
    }
    fmt::print("| `{}` | {} | {} | {} |\n",
               key->path.substr(section.empty() ? 0 : section.size() + 1), key->type.describe(),
               defaults_of(rows_led_by(*key)), meaning_of(*key));
  }
}

void print_refused_keys() {
  fmt::print("\n## Refused\n\n| key | refused | why |\n|---|---|---|\n");
  for (const Key& key : cfg::all_keys()) {
    if (!key.refused_choices.empty()) {
      fmt::print("| `{}` | {} | {} |\n", key.path,
                 cfg::either_of(cfg::words_of(key.refused_choices)), key.refusal);
    } else if (key.fate == Fate::refused) {
      fmt::print("| `{}` | {}{} | {} |\n", key.path,
                 key.fallback.empty() ? "any value" : fmt::format("all but `{}`", key.fallback),
                 key.only.path.empty() ? "" : ", where " + key.only.describe(), key.help);
    }
  }
}

void print_ignored_keys(Fate fate, std::string_view heading) {
  fmt::print("\n## {}\n\n| why | keys |\n|---|---|\n", heading);
  std::vector<std::string_view> reasons;
  for (const Key& first : cfg::all_keys()) {
    if (first.fate != fate || std::ranges::count(reasons, first.help) != 0) continue;
    reasons.push_back(first.help);
    std::vector<std::string_view> paths;
    for (const Key& key : cfg::all_keys()) {
      if (key.help == first.help) paths.push_back(key.path);
    }
    fmt::print("| {} | `{}` |\n", first.help, fmt::join(paths, "`, `"));
  }
}

void print_aliases() {
  fmt::print("\n## Other names\n\n| name | stands for |\n|---|---|\n");
  for (const cfg::Alias& alias : cfg::all_aliases()) {
    const auto values = cfg::words_of(alias.flag_values);
    fmt::print("| `{}` | `{}`{} |\n", alias.name, alias.path,
               values.empty() ? "" : fmt::format(": {} if true, else {}", values[1], values[0]));
  }
}

}  // namespace

void print_schema() {
  Json schema = Json::parse(R"({"$schema": "http://json-schema.org/draft-07/schema#",
      "title": "zerort config", "type": "object", "definitions": {"unset": {"enum": ["auto", null]},
      "quoted": {"anyOf": [{"$ref": "#/definitions/unset"},
          {"type": "string", "pattern": "^([Tt]rue|[Ff]alse|[-+]?[0-9.][-+0-9._eE]*)$"}]}}})");
  for (const Key& key : cfg::all_keys()) {
    if (cfg::find_key(key.path) != &key) continue;
    Json& entry = schema_of(schema, key.path);
    const std::string usual = " Default: " + defaults_of(rows_led_by(key)) + '.';
    entry["description"] = meaning_of(key) + (key.fate == Fate::honoured ? usual : "");
    if (key.fate == Fate::no_effect || key.type.kind == Kind::anything) continue;
    entry["anyOf"] = forms_schema(key.type);
  }
  for (const cfg::Alias& alias : cfg::all_aliases()) {
    schema_of(schema, alias.name)["description"] = fmt::format("Stands for {}.", alias.path);
  }
  fmt::print("{}\n", json_text(schema, 2));
}

void print_keys() {
  fmt::print(
      "# Config keys\n\n"
      "This page is the output of `zerort keys`. [configuration.md](configuration.md) explains "
      "files, `\"auto\"` and `zerort check`.\n");
  print_honoured_keys();
  print_refused_keys();
  print_ignored_keys(Fate::warned, "Ignored, with a warning");
  print_ignored_keys(Fate::no_effect, "Accepted, with no effect");
  print_aliases();
}

}  // namespace zerort::cli
