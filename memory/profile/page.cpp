#include "memory/profile/page.hpp"

#include <fmt/format.h>

#include "base/config/json_text.hpp"

namespace zerort::profile {
namespace {

constexpr std::string_view kViewer =
#include "memory/profile/viewer.inc"
    ;

/// With no '<' in it, no name can end the element that holds the data.
std::string inert_string(std::string_view text) {
  std::string json;
  for (const char each : cfg::json_string(text)) {
    if (each == '<') {
      json += "\\u003c";
    } else {
      json += each;
    }
  }
  return json;
}

std::string peaks_json(const MemoryReport& report) {
  std::vector<MemoryUse> uses = report.allocated;
  uses.insert(uses.end(), {report.total, report.live_gradients, report.gathered_weights});
  std::vector<std::string> members;
  members.reserve(uses.size());
  for (const MemoryUse& use : uses) {
    members.push_back(fmt::format("{}:{}", inert_string(use.label), use.peak_bytes));
  }
  return fmt::format("{{{}}}", fmt::join(members, ","));
}

std::string timeline_json(const Timeline::Recording& recording) {
  using Kind = Timeline::Kind;
  std::vector<std::string> phases;
  std::vector<std::string> samples;
  std::vector<std::string> calls;
  for (const Timeline::Entry& entry : recording.entries) {
    const auto add = [&](std::vector<std::string>& list, std::string_view prefix = {}) {
      list.push_back(fmt::format("[{},{},{}]", entry.time,
                                 inert_string(std::string(prefix) + entry.name), entry.amount));
    };
    if (entry.kind == Kind::phase) add(phases);
    if (entry.kind == Kind::memory) add(samples);
    if (entry.kind == Kind::forward) add(calls, "the forward scope of ");
    if (entry.kind == Kind::backward) add(calls, "the backward scope of ");
    if (entry.kind == Kind::hook) add(calls, "the hook of ");
  }
  return fmt::format(R"({{"end":{},"full":{},"phases":[{}],"samples":[{}],"calls":[{}]}})",
                     recording.end, recording.full, fmt::join(phases, ","), fmt::join(samples, ","),
                     fmt::join(calls, ","));
}

}  // namespace

std::string page_part(int rank, const MemoryReport& peaks, Yardsticks yardsticks,
                      const Timeline::Recording* recording) {
  return fmt::format(R"({{"rank":{},"peaks":{},"planned":{},"system":{},"timeline":{}}})", rank,
                     peaks_json(peaks), yardsticks.planned_bytes, yardsticks.system_bytes,
                     recording != nullptr ? timeline_json(*recording) : "null");
}

std::string page_file(const Heading& heading, const std::vector<std::string>& parts) {
  return fmt::format(
      "{}<script type=\"application/json\">\n"
      "{{\"title\":{},\"details\":{},\"ranks\":[{}]}}\n"
      "</script>\n",
      kViewer, inert_string(heading.title), inert_string(heading.details), fmt::join(parts, ","));
}

}  // namespace zerort::profile
