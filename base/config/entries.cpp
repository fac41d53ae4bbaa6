#include "base/config/entries.hpp"

#include <algorithm>
#include <utility>

#include "base/config/keys.hpp"
#include "base/config/text.hpp"
#include "base/fail.hpp"

namespace zerort::cfg {
namespace {

/// Looking for the nearest key takes time, and nobody reads a longer list.
constexpr std::size_t kMaxUnknownKeys = 50;

/// A position in the config: as the table has it, and as the file spells it.
struct Path {
  std::string current;
  std::string spelling;
  const Alias* alias = nullptr;

  Path child(std::string_view name) const {
    const std::string_view dot = spelling.empty() ? "" : ".";
    Path path{fmt::format("{}{}{}", current, dot, name),
              fmt::format("{}{}{}", spelling, dot, excerpt(name))};
    path.alias = find_alias(path.current);
    if (path.alias != nullptr) path.current = path.alias->path;
    return path;
  }

  Path descendant(std::string_view dotted) const {
    Path path = *this;
    for (std::size_t dot = 0; (dot = dotted.find('.')) != std::string_view::npos;) {
      if (!path.current.empty() && !is_block(path.current)) break;
      path = path.child(dotted.substr(0, dot));
      dotted.remove_prefix(dot + 1);
    }
    return path.child(dotted);
  }
};

bool is_auto(const Node& node) {
  return node.is_scalar() && equal_ignoring_case(trimmed(node.text), "auto");
}

Node word_node(std::string_view text, int line) {
  return {.kind = Node::Kind::word, .text = std::string(text), .line = line};
}

class Collector {
 public:
  /// An empty `origin` stands for the program.
  explicit Collector(std::string_view origin) : origin_(origin) {}

  Entries take() { return std::move(entries_); }

  void add_members(const Path& block, const Node& object) {
    for (const Node& member : object.children) {
      if (member.name.find('.') == std::string::npos) {
        add(block.child(member.name), member);
      } else if (is_within(block.current, "zerort") || origin_.empty()) {
        add(block.descendant(member.name), member);
      } else {
        add_unknown({"", block.child(member.name).spelling}, member, block.current);
      }
    }
  }

  void add(const Path& path, const Node& node) {
    if (const Key* key = find_key(path.current)) {
      node.kind == Node::Kind::null ? add_null(*key, path, node) : add_key(*key, path, node);
    } else if (is_block(path.current)) {
      add_block(path, node);
    } else {
      add_unknown(path, node, path.current);
    }
  }

 private:
  Entry entry_for(const Path& path, const Node& node) const {
    return {.place = origin_.empty() ? "" : fmt::format("{}:{}", origin_, node.line),
            .spelling = path.spelling,
            .found = node.to_string(),
            .under_alias = path.spelling != path.current};
  }

  /// Null is how a file says "none". Where the default is something else, it is likely a slip.
  void add_null(const Key& key, const Path& path, const Node& node) {
    if (origin_.empty() || key.fate != Fate::honoured || key.fallback.empty()) return;
    entries_.warnings.push_back(entry_for(path, node).describe() + ", which counts as left out");
  }

  void add_key(const Key& key, const Path& path, const Node& node) {
    Entry entry = entry_for(path, node);
    if (!is_auto(node)) entry.value = checked_value(key, path, node, entry);
    if (entry.value && !entry.value->caveat.empty()) {
      entries_.warnings.push_back(fmt::format("{}; {}", entry.describe(), entry.value->caveat));
    }
    keep(key.path, std::move(entry));
  }

  static Value checked_value(const Key& key, const Path& path, const Node& node,
                             const Entry& entry) {
    const auto checked = [&](const Node& candidate, const Type& type) {
      std::optional<Value> value = value_of(candidate, type);
      if (!value) fail("{}; it must be {}", entry.describe(), type.describe());
      return *std::move(value);
    };
    if (path.alias != nullptr && !path.alias->flag_values.empty()) {
      const auto flag = static_cast<std::size_t>(checked(node, {Type::Kind::flag}).integer);
      return checked(word_node(words_of(path.alias->flag_values)[flag], node.line), key.type);
    }
    // Refused only when the config is resolved, so that Config::set can still replace it.
    const Type refused{.kind = Type::Kind::choice, .choices = key.refused_choices};
    if (std::optional<Value> value = value_of(node, refused)) return *std::move(value);
    return checked(node, key.type);
  }

  /// Of two names for one key, the one with a value wins, and then the current one.
  void keep(std::string_view path, Entry entry) {
    const auto [slot, fresh] = entries_.by_path.try_emplace(std::string(path), entry);
    if (fresh) return;
    Entry& kept = slot->second;
    if (entry.value && (!kept.value || (kept.under_alias && !entry.under_alias))) {
      std::swap(kept, entry);
    }
    if (entry.value && entry.value->json != kept.value->json) {
      entries_.warnings.push_back(fmt::format("{}, but {} is {} and takes precedence",
                                              entry.describe(), kept.spelling, kept.found));
    }
  }

  void add_block(const Path& path, const Node& node) {
    if (node.kind == Node::Kind::object) return add_members(path, node);
    if (node.kind == Node::Kind::null || is_auto(node)) return;
    if (path.current == "zero_optimization") {
      // The oldest files switch stage 1 on with a flag.
      if (const auto flag = value_of(node, {Type::Kind::flag})) {
        return add(path.child("stage"), word_node(std::to_string(flag->integer), node.line));
      }
    }
    const Key* enabled = find_key(path.current + ".enabled");
    if (enabled != nullptr && enabled->type.truthy && node.is_scalar()) {
      return add(path.child("enabled"), node);
    }
    if (find_key(path.current + ".*") != nullptr && enabled == nullptr) {
      return add_unknown(path, node, path.current);
    }
    fail("{}; it must be a block, {{...}}", entry_for(path, node).describe());
  }

  /// `within` is the path itself, or the nearest block that the table knows.
  void add_unknown(const Path& path, const Node& node, std::string_view within) {
    for (const Key& key : all_keys()) {
      if (key.path.ends_with(".*") && is_within(within, key.path.substr(0, key.path.size() - 2))) {
        Entry entry = entry_for(path, node);
        entry.spelling = key.path;
        entry.value = Value{};
        entries_.by_path.try_emplace(std::string(key.path), std::move(entry));
        return;
      }
    }
    if (++unknown_keys_ > kMaxUnknownKeys) {
      if (unknown_keys_ == kMaxUnknownKeys + 1) {
        entries_.warnings.emplace_back("there are more unknown keys; they are ignored too");
      }
      return;
    }
    const std::string place = entry_for(path, node).place;
    const std::string advice = path.current.empty() ? "a file spells a dotted path as nested blocks"
                                                    : fmt::format("the nearest known key is {}",
                                                                  nearest_key(path.current));
    entries_.warnings.push_back(fmt::format("{}{}unknown key {} is ignored; {}", place,
                                            place.empty() ? "" : ": ", path.spelling, advice));
  }

  std::string_view origin_;
  Entries entries_;
  std::size_t unknown_keys_ = 0;
};

}  // namespace

std::string Entry::describe() const {
  return fmt::format("{}{}{} is {}", place, place.empty() ? "" : ": ", spelling, found);
}

const Entry* Entries::find(std::string_view path) const {
  const auto found = by_path.find(path);
  return found == by_path.end() ? nullptr : &found->second;
}

bool Entries::has_block(std::string_view block) const {
  return std::ranges::any_of(by_path,
                             [&](const auto& entry) { return is_within(entry.first, block); });
}

bool Entries::displace(std::string_view block, std::string_view path) const {
  const std::string type = fmt::format("{}.type", block);
  return std::ranges::any_of(by_path, [&](const auto& given) {
    const std::string& reach = given.second.block;
    return is_within(given.first, block) &&
           (reach.empty() || given.first == type || is_within(path, reach));
  });
}

Entries entries_of_document(const Node& document, std::string_view origin) {
  Collector collector(origin.empty() ? "config" : origin);
  collector.add_members({}, document);
  return collector.take();
}

Assignment assignment_of(std::string_view key, std::string_view value) {
  key = trimmed(key);
  if (key.empty()) fail("a config key must not be empty");
  const Path path = Path().descendant(key);
  Collector collector("");
  collector.add(path, parse_value(value, "the value of " + path.spelling));
  return {path.current, collector.take()};
}

}  // namespace zerort::cfg
