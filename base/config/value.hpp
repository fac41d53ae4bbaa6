// What a key may hold, and the one form that all its spellings come to.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

#include "base/config/document.hpp"

namespace zerort::cfg {

struct Type {
  enum class Kind : std::uint8_t {
    flag,
    integer,
    size,   ///< An integer that programs compute, so a fraction is rounded down.
    bytes,  ///< A number with a unit, such as "6GiB".
    real,
    betas,
    choice,
    text,
    anything
  };
  static constexpr double kUnbounded = std::numeric_limits<double>::infinity();

  Kind kind = Kind::anything;
  double low = 0;
  double high = kUnbounded;
  bool excludes_low = false;
  bool excludes_high = false;
  /// A flag that DeepSpeed hands to Python's `if`, for which any other word is true.
  bool truthy = false;
  /// Words, in the order of the enum that stores them. For an integer they stand for 0, -1 and so
  /// on.
  std::string_view choices;

  /// Completes "it must be".
  std::string describe() const;
};

struct Value {
  std::string json;
  std::string text;          ///< `json`, or what a string holds.
  std::int64_t integer = 0;  ///< Also a flag, and the position of a choice.
  double real = 0;
  double second_real = 0;  ///< Of betas.
  /// How it was read, if that is worth a warning.
  std::string caveat;
};

/// Empty if `type` does not allow it.
std::optional<Value> value_of(const Node& node, const Type& type);

}  // namespace zerort::cfg
