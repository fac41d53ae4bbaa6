#include "runtime/reports/profiler.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/file.hpp"
#include "comm/consensus.hpp"
#include "device/cpu/host_memory.hpp"
#include "memory/profile/formats.hpp"

namespace zerort {
namespace {

/// The first grows the pools, and the others show that they stay as they are.
constexpr int kProfiledSteps = 3;
/// Shared among the ranks, so that a trace stays near 50 MB however large the job.
constexpr std::size_t kEntriesInAll = 400'000;
constexpr std::size_t kFewestEntries = 100;

constexpr const char* kPageSuffix = ".html";
constexpr const char* kTraceSuffix = ".trace.json";

void check_prefix(const std::string& prefix) {
  if (prefix.ends_with('/')) {
    fail("zerort.profile is '{0}'; it must end in the start of a file's name, as '{0}run' does",
         prefix);
  }
  try {
    for (const char* suffix : {kPageSuffix, kTraceSuffix}) const AtomicFile trial(prefix + suffix);
  } catch (const Error& error) {
    fail("zerort.profile is '{}', which cannot be written: {}", prefix, error.what());
  }
}

void replace_file(const std::string& path, const std::string& text) {
  AtomicFile file(path);
  file.append(std::as_bytes(std::span(text)));
  file.commit();
}

}  // namespace

Profiler::Profiler(const Parts& parts, std::int64_t planned_bytes)
    : parts_(parts), planned_bytes_(planned_bytes) {
  const Consensus consensus(parts.everyone);
  const std::string& prefix = parts_.job.settings.profile_path;
  const std::vector<std::string> prefixes = consensus.gather_text("the profile", prefix);
  if (std::ranges::all_of(prefixes, &std::string::empty)) return;

  writes_ = !prefix.empty() &&
            std::ranges::find(prefixes, prefix) - prefixes.begin() == parts_.everyone.rank();
  consensus.together("the start of the profile", [&] {
    if (writes_) check_prefix(prefix);
  });
  resident_at_start_ = proportional_set_size();
  parts_.timeline.start(std::max(kEntriesInAll / prefixes.size(), kFewestEntries));
  parts_.ledger.record_to(parts_.timeline);
  on_ = true;
}

Profiler::~Profiler() {
  const std::string& prefix = parts_.job.settings.profile_path;
  if (steps_ > 0 || prefix.empty()) return;
  try {
    const int rank = parts_.everyone.rank();
    const Timeline::Recording recording = parts_.timeline.read();
    write(writes_ ? prefix : fmt::format("{}.rank{}", prefix, rank),
          {profile::page_part(rank, report(), yardsticks(), &recording)},
          {profile::trace_part(rank, recording)});
  } catch (...) {  // NOLINT(bugprone-empty-catch): out of memory, or the caller's log has thrown.
  }
}

void Profiler::measure_activations() {
  constexpr std::int64_t kNoise = 1 << 20;  // Strings and small buffers, the engine's among them.
  const std::int64_t held = programs_bytes();
  least_in_step_ = std::min(least_in_step_, held);
  const std::int64_t bytes = held - least_in_step_ < kNoise ? 0 : held - least_in_step_;
  if (const std::int64_t change = bytes - activations_.read().current_bytes)
    activations_.add(change);
}

// Only its changes mean anything. On the host, the engine maps all its large buffers itself.
std::int64_t Profiler::programs_bytes() const {
  const Device& device = parts_.streams.device;
  return device.is_host() ? heap_bytes() : -device.free_bytes() - parts_.ledger.device_bytes();
}

MemoryReport Profiler::report() const {
  MemoryReport peaks = parts_.ledger.report();
  if (activations_.read().peak_bytes > 0) peaks.allocated.push_back(activations_.read());
  return peaks;
}

void Profiler::publish() {
  struct Standing {
    std::int64_t peak_bytes;
    std::int64_t time;
  };

  parts_.streams.drain();
  Timeline& timeline = parts_.timeline;
  const Consensus consensus(parts_.everyone);
  const int rank = parts_.everyone.rank();
  const std::int64_t time = timeline.now();
  const Timeline::Recording recording = timeline.read();
  const MemoryReport peaks = report();
  const profile::Yardsticks measured = yardsticks();

  const auto ranks = consensus.gather("the profile", Standing{peaks.total.peak_bytes, time});
  const bool drawn =
      std::ranges::max_element(ranks, {}, &Standing::peak_bytes) == ranks.begin() + rank;
  const std::vector<std::string> page = consensus.gather_text(
      "the profile's page",
      profile::page_part(rank, peaks, measured, drawn ? &recording : nullptr));
  const std::vector<std::string> trace =
      consensus.gather_text("the profile's trace", profile::trace_part(rank, recording));
  ++steps_;
  consensus.together("the writing of the profile", [&] {
    if (writes_) write(parts_.job.settings.profile_path, page, trace);
  });

  // This takes the writing out of the picture, and keeps the clocks of different hosts together.
  timeline.set_clock(std::ranges::max(ranks, {}, &Standing::time).time);
  if (steps_ < kProfiledSteps) return;
  timeline.stop();
  on_ = false;
}

void Profiler::write(const std::string& prefix, const std::vector<std::string>& page,
                     const std::vector<std::string>& trace) const {
  try {
    replace_file(prefix + kPageSuffix, profile::page_file(heading(), page));
    replace_file(prefix + kTraceSuffix, profile::trace_file(trace));
  } catch (const Error& error) {
    parts_.log.warn(fmt::format("the profile was not written: {}", error.what()));
  }
}

profile::Yardsticks Profiler::yardsticks() const {
  return {planned_bytes_, std::max<std::int64_t>(proportional_set_size() - resident_at_start_, 0)};
}

profile::Heading Profiler::heading() const {
  const Settings& settings = parts_.job.settings;
  std::int64_t elements = 0;
  for (const ParameterSpec& parameter : parts_.job.model.parameters)
    elements += parameter.elements();
  return {
      fmt::format("Stage {}, {}gradients {}", settings.zero.stage,
                  settings.state == StateKind::compact ? "compact state, " : "",
                  settings.immediate_grad_update ? "released at once" : "deferred"),
      fmt::format("{:.4g}M {} parameters in {} unit(s), on {} {} rank(s)",
                  static_cast<double>(elements) / 1e6, name_of(settings.dtype),
                  parts_.job.model.units.size(), parts_.everyone.size(), name_of(settings.device))};
}

}  // namespace zerort
