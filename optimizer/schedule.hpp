// Learning-rate schedules, as DeepSpeed computes them.
#pragma once

#include <cstdint>
#include <optional>

#include "base/settings.hpp"

namespace zerort {

struct Rates {
  double lr = 0;
  /// Set where the schedule replaces the optimizer's own.
  std::optional<double> beta1;
  std::optional<double> beta2;
};

/// The rates of an update, counted from 1; skipped steps do not count. Muon has two rates: ask
/// once for each, with that rate as `optimizer.lr`.
Rates rates_at(const ScheduleSettings& schedule, const OptimizerSettings& optimizer,
               std::int64_t update);

}  // namespace zerort
