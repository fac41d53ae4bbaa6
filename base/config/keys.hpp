// The table of config keys. Reading, checking, `zerort check`, the JSON Schema and the reference
// page all follow from it.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/config/value.hpp"
#include "base/settings.hpp"

namespace zerort::cfg {

enum class Fate : std::uint8_t {
  honoured,
  no_effect,  ///< Accepted, with `help` as the note.
  warned,     ///< Any value but the default gets a warning, with `help` as the reason.
  refused,    ///< Any value but the default is an error, with `help` as the reason.
};

/// Holds where an earlier key has one of `values`, and always if `path` is empty.
struct Condition {
  std::string_view path;
  std::string_view values;

  /// Such as "optimizer.type is Adam or AdamW".
  std::string describe() const;
};

struct Key {
  using Store = void (*)(Settings&, const Value&);

  /// One that ends in ".*" stands for whatever else its block holds.
  std::string_view path;
  Type type;
  /// JSON text, or empty for none.
  std::string_view fallback;
  std::string_view help;
  Store store = nullptr;
  Fate fate = Fate::honoured;
  /// Where the key exists at all. A path has a row, of the same type, for each of its defaults.
  Condition only;
  /// Where its value changes anything.
  Condition needs;
  /// With no value of its own, it follows this earlier key.
  std::string_view follows;
  /// An engine cannot start without it.
  bool required = false;
  /// The ranks' configs need not agree on it.
  bool may_differ = false;
  /// Words that DeepSpeed allows here and zerort refuses, and why.
  std::string_view refused_choices;
  std::string_view refusal;
};

/// An older or second name for a key or a block.
struct Alias {
  std::string_view name;
  std::string_view path;
  /// If the alias is a flag, the values of `path` that false and true stand for.
  std::string_view flag_values;
};

std::span<const Key> all_keys();
std::span<const Alias> all_aliases();

/// The first row for `path`, or null.
const Key* find_key(std::string_view path);
const Alias* find_alias(std::string_view name);
/// Whether `path` lies within `block`, or is `block`.
bool is_within(std::string_view path, std::string_view block);
/// Whether the table has keys below `path`.
bool is_block(std::string_view path);
/// The known key or block that `path` is most likely a slip for.
std::string_view nearest_key(std::string_view path);

}  // namespace zerort::cfg
