// The memory report: one HTML file that holds its data, and the script that draws it.
#pragma once

#include <string>
#include <vector>

#include "memory/timeline.hpp"
#include "zerort/report.hpp"

namespace zerort::profile {

struct Heading {
  std::string title;
  std::string details;
};

/// What to hold a rank's total against. 0 is unknown.
struct Yardsticks {
  std::int64_t planned_bytes = 0;
  /// How far the process has grown since the engine began, with the model's own memory.
  std::int64_t system_bytes = 0;
};

/// One rank's part of a page. Only the rank that is to be drawn gives its recording.
std::string page_part(int rank, const MemoryReport& peaks, Yardsticks yardsticks,
                      const Timeline::Recording* recording);

std::string page_file(const Heading& heading, const std::vector<std::string>& parts);

}  // namespace zerort::profile
