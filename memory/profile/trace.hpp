// Timelines in Chrome's trace event format, which Perfetto opens.
#pragma once

#include <string>
#include <vector>

#include "memory/timeline.hpp"

namespace zerort::profile {

/// One rank's part of a trace: a process with a track for its phases, one for each of its threads
/// and a counter for each label.
std::string trace_part(int rank, const Timeline::Recording& recording);

std::string trace_file(const std::vector<std::string>& parts);

}  // namespace zerort::profile
