// What a file or a program says, matched against the table of keys but not yet against itself.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/config/document.hpp"
#include "base/config/value.hpp"
#include "zerort/config.hpp"

namespace zerort {
namespace cfg {

struct Entry {
  std::optional<Value> value;  ///< Empty for "auto".
  std::string place;           ///< Such as "ds_config.json:7"; empty for the program's.
  std::string spelling;        ///< The path as written.
  std::string found;           ///< The value as written.
  bool under_alias = false;
  /// The block that it was supplied with, if any. For what was set, the key or block that it stands
  /// for; empty if that is the file's entry.
  std::string block;

  /// Such as `ds_config.json:7: zero_optimization.stage is 4`.
  std::string describe() const;
};

struct Entries {
  /// By the path in the table.
  std::map<std::string, Entry, std::less<>> by_path;
  std::vector<std::string> warnings;

  const Entry* find(std::string_view path) const;
  bool has_block(std::string_view block) const;
  /// Whether these take the place of the key at `path` in a `block` that the program supplies.
  bool displace(std::string_view block, std::string_view path) const;
};

/// Throws InputError for a value that its key does not allow.
Entries entries_of_document(const Node& document, std::string_view origin);

struct Assignment {
  std::string path;  ///< Of the key or block that was assigned to, under its current name.
  Entries entries;
};
Assignment assignment_of(std::string_view key, std::string_view value);

}  // namespace cfg

struct Config::Source {
  std::string origin = "config";
  cfg::Entries given;  ///< The file's, under whatever was set.
  cfg::Entries supplied;
};

}  // namespace zerort
