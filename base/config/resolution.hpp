// A config with every key decided: where each value came from, and whether it has an effect.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/config/entries.hpp"
#include "base/config/keys.hpp"
#include "base/settings.hpp"

namespace zerort {
namespace cfg {

struct Resolved {
  const Key* key = nullptr;
  std::optional<Value> value;
  /// The entry that gave the value; without one it is the default.
  std::optional<Entry> entry;
  bool supplied = false;
  bool was_auto = false;
  bool in_effect = false;

  bool is(std::string_view text) const { return value && value->text == text; }
  /// Such as `ds_config.json:7: zero_optimization.stage is 4`.
  std::string describe() const;
};

}  // namespace cfg

struct Resolution {
  std::string origin;
  Settings settings;
  /// In the table's order. Keys that zerort does not honour are here only if the config has them.
  std::vector<cfg::Resolved> keys;

  const cfg::Resolved* find(std::string_view path) const;
  cfg::Resolved* find(std::string_view path);
  /// The keys that an engine needs, and nobody has given yet.
  std::vector<const cfg::Key*> missing() const;
};

/// Throws InputError for a refused feature, or keys that contradict each other.
Resolution resolve(const Config& config);

namespace cfg {

/// Applies the rules that span several keys, once each key has its own value.
void reconcile(Resolution& resolution);

}  // namespace cfg
}  // namespace zerort
