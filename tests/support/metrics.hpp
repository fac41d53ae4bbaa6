#pragma once

#include <cstdlib>
#include <string>
#include <vector>

namespace zerort::test {

/// One member's value on each line of a metrics file.
inline std::vector<double> column_of(const std::string& metrics, const std::string& name) {
  const std::string key = '"' + name + "\": ";
  std::vector<double> values;
  for (auto at = metrics.find(key); at != std::string::npos; at = metrics.find(key, at + 1)) {
    values.push_back(std::strtod(&metrics[at + key.size()], nullptr));
  }
  return values;
}

}  // namespace zerort::test
