#include <fmt/core.h>

#include <algorithm>

#include "base/config/keys.hpp"
#include "base/config/text.hpp"

namespace zerort::cfg {
namespace {

std::string_view last_name(std::string_view path) { return path.substr(path.rfind('.') + 1); }

std::string_view parent_of(std::string_view path) {
  const std::size_t dot = path.rfind('.');
  return path.substr(0, dot == std::string_view::npos ? 0 : dot);
}

}  // namespace

std::string Condition::describe() const {
  return fmt::format("{} is {}", path, either_of(words_of(values)));
}

const Key* find_key(std::string_view path) {
  const auto keys = all_keys();
  const auto found = std::ranges::find(keys, path, &Key::path);
  return found == keys.end() ? nullptr : &*found;
}

const Alias* find_alias(std::string_view name) {
  const auto aliases = all_aliases();
  const auto found = std::ranges::find(aliases, name, &Alias::name);
  return found == aliases.end() ? nullptr : &*found;
}

bool is_within(std::string_view path, std::string_view block) {
  return path.starts_with(block) && (path.size() == block.size() || path[block.size()] == '.');
}

bool is_block(std::string_view path) {
  return std::ranges::any_of(
      all_keys(), [&](const Key& key) { return key.path != path && is_within(key.path, path); });
}

std::string_view nearest_key(std::string_view path) {
  constexpr std::size_t kLongestName = 64;
  const std::string_view name = last_name(path).substr(0, kLongestName);
  std::string_view nearest;
  std::size_t least = SIZE_MAX;
  const auto consider = [&](std::string_view known) {
    if (known.ends_with('*')) return;
    // The right name in the wrong block is nearer than any misspelling. A word added or left out
    // is nearer than its length suggests.
    const std::string_view known_name = last_name(known);
    const std::size_t edits = edit_distance(name, known_name);
    const bool part = known_name.find(name) != std::string_view::npos;
    const std::size_t distance =
        (part ? edits : 3 * edits) + (parent_of(known) == parent_of(path) ? 0 : 1 + edits);
    if (distance < least) {
      least = distance;
      nearest = known;
    }
  };
  for (const Key& key : all_keys()) {
    for (auto known = key.path; !known.empty(); known = parent_of(known)) consider(known);
  }
  for (const Alias& alias : all_aliases()) consider(alias.name);
  return nearest;
}

}  // namespace zerort::cfg
