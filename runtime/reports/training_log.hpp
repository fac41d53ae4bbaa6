#pragma once

#include "base/log.hpp"
#include "optimizer/loss_scaler.hpp"
#include "runtime/job.hpp"

namespace zerort {

/// What an engine says as it starts, and after its steps.
class TrainingLog {
 public:
  TrainingLog(const Job& job, const Log& log, const LossScaler& loss_scaler)
      : job_(job), log_(log), loss_scaler_(loss_scaler) {}

  void start(const MemoryReport& memory, std::string_view reduction) const;
  /// `discarded` is the caller's own choice, and needs no warning.
  void step(const StepResult& result, bool discarded, const Progress& progress,
            const TimeReport& times);

 private:
  const Job& job_;
  const Log& log_;
  const LossScaler& loss_scaler_;
  std::int64_t steps_ = 0;
  std::uint64_t lost_steps_ = 0;
};

}  // namespace zerort
