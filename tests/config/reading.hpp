#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/settings.hpp"
#include "tests/support/check.hpp"

namespace zerort::test {

inline Settings read(std::string_view text) { return settings_of(Config::parse(text, "ds.json")); }

inline std::string refusal(std::string_view text) {
  return error_of<InputError>([&] { read(text); });
}

inline std::string joined(const std::vector<std::string>& lines) {
  std::string text;
  for (const std::string& line : lines) text += line + '\n';
  return text;
}

}  // namespace zerort::test
