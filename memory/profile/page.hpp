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

/// One rank's part of a page. Only the rank that is to be drawn gives its recording.
std::string page_part(int rank, const MemoryReport& peaks, const Timeline::Recording* recording);

std::string page_file(const Heading& heading, const std::vector<std::string>& parts);

}  // namespace zerort::profile
