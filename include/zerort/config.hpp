#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "zerort/view.hpp"

namespace zerort {

struct Resolution;

/// A DeepSpeed `ds_config.json`. Every call is local, and throws InputError for a bad file or
/// value.
///
/// Keys are dotted paths such as "zero_optimization.stage", and values are JSON text; a bare word
/// stands for a string.
class ZERORT_API Config {
 public:
  /// Every default, as from the file "{}".
  Config();
  static Config load(const std::filesystem::path& file);
  /// `origin` stands for the file's name in messages.
  static Config parse(std::string_view text, std::string_view origin = "config");

  /// Sets a key or replaces a block, whatever the file says; "null" removes it.
  Config& set(std::string_view key, std::string_view value);
  /// Gives the program's value for a key that the file leaves out or sets to "auto". A whole
  /// block, such as "optimizer", fills only the "auto" keys of a file that has that block. A
  /// set() of the block or its type counts as the file's; one of another key changes only that key.
  Config& supply(std::string_view key, std::string_view value);
  /// A key's value as things stand, or else its default; none if it has neither. A string comes
  /// without its quotes.
  std::optional<std::string> get(std::string_view key) const;

  int stage() const;
  /// The type of weights and gradients, unless a parameter has its own.
  DType dtype() const;
  DeviceKind device() const;
  int tensor_parallel_size() const;
  bool tensor_parallel_overlap() const;

 private:
  struct Source;
  friend Resolution resolve(const Config& config);

  std::shared_ptr<const Source> source_;
};

}  // namespace zerort
