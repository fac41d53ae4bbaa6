#pragma once

#include <string>
#include <vector>

#include "base/log.hpp"
#include "memory/ledger.hpp"
#include "memory/profile/formats.hpp"
#include "runtime/backend.hpp"
#include "runtime/job.hpp"

namespace zerort {

/// Carries out `zerort.profile`: records the first steps, and writes the page and the trace anew
/// after each of them.
///
/// If any rank names a prefix, all record. Each prefix is written by the first rank that names it.
class Profiler {
 public:
  struct Parts {
    const Job& job;
    const Streams& streams;
    const Log& log;
    Transport& everyone;
    Ledger& ledger;
    Timeline& timeline;
  };

  /// Collective. Throws InputError on every rank if a prefix cannot be written.
  Profiler(const Parts& parts, std::int64_t planned_bytes);
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;
  /// If no step has ended, each rank writes what it alone has seen.
  ~Profiler();

  /// Activations are the program's own, so they are taken to be all that it has allocated since the
  /// last step ended.
  void sample_activations() {
    if (on_) measure_activations();
  }
  /// Collective.
  void end_step() {
    if (!on_) return;
    publish();
    least_in_step_ = programs_bytes();
  }

 private:
  void measure_activations();
  std::int64_t programs_bytes() const;
  MemoryReport report() const;
  void publish();
  /// A failure is a warning, since a report is not worth a run.
  void write(const std::string& prefix, const std::vector<std::string>& page,
             const std::vector<std::string>& trace) const;
  profile::Yardsticks yardsticks() const;
  profile::Heading heading() const;

  const Parts parts_;
  bool on_ = false;
  bool writes_ = false;
  int steps_ = 0;
  std::int64_t planned_bytes_;
  std::int64_t resident_at_start_ = 0;
  Gauge activations_{"activations", &parts_.timeline};
  std::int64_t least_in_step_ = INT64_MAX;  // Of programs_bytes().
};

}  // namespace zerort
