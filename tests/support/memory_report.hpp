#pragma once

#include <algorithm>
#include <string_view>

#include "zerort/report.hpp"

namespace zerort::test {

/// Zeros for a label that the report does not have.
inline MemoryUse use_under(const MemoryReport& report, std::string_view label) {
  const auto use = std::ranges::find(report.allocated, label, &MemoryUse::label);
  return use == report.allocated.end() ? MemoryUse{} : *use;
}

inline std::int64_t bytes_under(const MemoryReport& report, std::string_view label) {
  return use_under(report, label).current_bytes;
}

}  // namespace zerort::test
