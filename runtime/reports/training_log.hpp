#pragma once

#include "base/log.hpp"
#include "optimizer/loss_scaler.hpp"
#include "runtime/job.hpp"
#include "runtime/reports/monitors/monitors.hpp"

namespace zerort {

/// What an engine says as it starts, and after its steps: lines of text, and points of curves.
class TrainingLog {
 public:
  TrainingLog(const Job& job, const Log& log, const LossScaler& loss_scaler)
      : monitors(job.settings, log, loss_scaler), job_(job), log_(log), loss_scaler_(loss_scaler) {}

  void start(const MemoryReport& memory, std::string_view reduction) const;
  /// `discarded` is the caller's own choice, and needs no warning.
  void step(const StepResult& result, bool discarded, const Progress& progress,
            const TimeReport& times);

  Monitors monitors;

 private:
  const Job& job_;
  const Log& log_;
  const LossScaler& loss_scaler_;
  std::int64_t steps_ = 0;
  std::uint64_t lost_steps_ = 0;
};

}  // namespace zerort
