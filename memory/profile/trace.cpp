#include "memory/profile/trace.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/config/json_text.hpp"

namespace zerort::profile {
namespace {

/// In the order of Timeline::Kind.
constexpr std::string_view kCategories[] = {"phase",      "forward", "backward", "hook",
                                            "collective", "wait",    "memory"};

std::string microseconds(std::int64_t nanoseconds) {
  return fmt::format("{}.{:03}", nanoseconds / 1000, nanoseconds % 1000);
}

std::string track_name(std::string_view track, int rank, int thread, std::string_view name) {
  return fmt::format(R"({{"ph":"M","name":"{}_name","pid":{},"tid":{},"args":{{"name":"{}"}}}})",
                     track, rank + 1, thread, name);
}

std::string trace_event(int rank, const Timeline::Entry& entry, int first_thread) {
  const std::string common = fmt::format(
      R"("name":{},"cat":"{}","pid":{},"ts":{})", cfg::json_string(entry.name),
      kCategories[static_cast<std::size_t>(entry.kind)], rank + 1, microseconds(entry.time));
  if (entry.kind == Timeline::Kind::memory) {
    return fmt::format(R"({{"ph":"C",{},"args":{{"bytes":{}}}}})", common, entry.amount);
  }
  return fmt::format(R"({{"ph":"X",{},"tid":{},"dur":{}}})", common,
                     first_thread + (entry.kind == Timeline::Kind::phase ? 0 : entry.thread),
                     microseconds(entry.amount));
}

}  // namespace

std::string trace_part(int rank, const Timeline::Recording& recording) {
  // Viewers take these for the system's ids: 0 is its idle process, and no two threads are alike.
  const int first_thread = 1000 * (rank + 1);
  std::vector<std::string> lines{
      track_name("process", rank, first_thread, fmt::format("rank {}", rank)),
      track_name("thread", rank, first_thread, "phase")};
  int threads = 0;
  for (const Timeline::Entry& entry : recording.entries) {
    lines.push_back(trace_event(rank, entry, first_thread));
    threads = std::max(threads, entry.thread);
  }
  for (int thread = 1; thread <= threads; ++thread) {
    lines.push_back(
        track_name("thread", rank, first_thread + thread, thread == 1 ? "caller" : "other thread"));
  }
  return fmt::format("{}", fmt::join(lines, ",\n"));
}

std::string trace_file(const std::vector<std::string>& parts) {
  return fmt::format("{{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n{}\n]}}\n",
                     fmt::join(parts, ",\n"));
}

}  // namespace zerort::profile
