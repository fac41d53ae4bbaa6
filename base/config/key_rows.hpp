// The vocabulary that the table of keys is written in.
#pragma once

#include <climits>
#include <optional>
#include <type_traits>
#include <vector>

#include "base/config/keys.hpp"

namespace zerort::cfg::rows {

inline constexpr Type kFlag{Type::Kind::flag};
inline constexpr Type kTruthy{.kind = Type::Kind::flag, .truthy = true};
inline constexpr Type kCount{Type::Kind::integer};
inline constexpr Type kPositiveCount{.kind = Type::Kind::integer, .low = 1};
inline constexpr Type kSize{Type::Kind::size};
inline constexpr Type kReal{Type::Kind::real};
inline constexpr Type kPositiveReal{.kind = Type::Kind::real, .excludes_low = true};
inline constexpr Type kBelowOne{.kind = Type::Kind::real, .high = 1, .excludes_high = true};
inline constexpr Type kText{Type::Kind::text};
inline constexpr Type kAnything{Type::Kind::anything};

constexpr Type integer(double low, double high = INT_MAX) {
  return {.kind = Type::Kind::integer, .low = low, .high = high};
}
constexpr Type choice(std::string_view words) {
  return {.kind = Type::Kind::choice, .choices = words};
}

template <class T>
void store_value(T& member, const Value& value) {
  if constexpr (std::is_floating_point_v<T>) {
    member = value.real;
  } else if constexpr (std::is_same_v<T, std::string>) {
    member = value.text;
  } else {
    member = static_cast<T>(value.integer);
  }
}

template <class T>
void store_value(std::optional<T>& member, const Value& value) {
  store_value(member.emplace(), value);
}

/// Stores a value in the member of Settings that `Members` lead to.
template <auto... Members>
void into(Settings& settings, const Value& value) {
  store_value((settings.*....*Members), value);
}

struct Row : Key {
  template <class T>
  constexpr Row with(T Key::* member, T value) const {
    Row row = *this;
    row.*member = value;
    return row;
  }

  constexpr Row only_if(Condition condition) const { return with(&Key::only, condition); }
  constexpr Row needing(Condition condition) const { return with(&Key::needs, condition); }
  constexpr Row following(std::string_view other) const { return with(&Key::follows, other); }
  constexpr Row without_default() const { return with(&Key::required, true); }
  constexpr Row per_rank() const { return with(&Key::may_differ, true); }
  constexpr Row refusing(std::string_view choices, std::string_view reason) const {
    return with(&Key::refused_choices, choices).with(&Key::refusal, reason);
  }
};

constexpr Row honoured(std::string_view path, Type type, std::string_view fallback,
                       Key::Store store, std::string_view help) {
  return {{path, type, fallback, help, store, Fate::honoured}};
}
constexpr Row no_effect(std::string_view path, Type type, std::string_view fallback,
                        std::string_view note) {
  return {{path, type, fallback, note, nullptr, Fate::no_effect}};
}
constexpr Row no_effect(std::string_view path, std::string_view note) {
  return no_effect(path, kAnything, "", note);
}
constexpr Row warned(std::string_view path, Type type, std::string_view harmless_value,
                     std::string_view reason) {
  return {{path, type, harmless_value, reason, nullptr, Fate::warned}};
}
constexpr Row refused(std::string_view path, Type type, std::string_view harmless_value,
                      std::string_view reason) {
  return {{path, type, harmless_value, reason, nullptr, Fate::refused}};
}

/// The parts of the table, in its order: a condition looks only at the rows before it.
std::span<const Row> engine_rows();
std::span<const Row> optimizer_rows();
std::span<const Row> foreign_rows();

}  // namespace zerort::cfg::rows
