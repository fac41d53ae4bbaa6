#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "runtime/reports/monitors/writer.hpp"

namespace zerort {

/// Points in the making: a weighted mean for each series and count of samples.
class Means {
 public:
  void add(std::string_view name, std::int64_t samples, double sum, double weight);
  /// Adds what another rank has packed.
  void merge(std::string_view packed);

  // Each of these leaves it empty.
  std::string pack();
  /// In the order of their samples.
  std::vector<Point> take();

 private:
  struct Total {
    double sum = 0;
    double weight = 0;
  };
  struct Packed;

  std::map<std::pair<std::int64_t, std::string>, Total> totals_;
};

}  // namespace zerort
