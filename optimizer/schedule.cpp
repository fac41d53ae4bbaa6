#include "optimizer/schedule.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace zerort {
namespace {

/// DeepSpeed steps its scheduler after the optimizer and starts it at -1, so the first two updates
/// both use the lowest rate.
struct WarmupClock {
  WarmupClock(const ScheduleSettings& schedule, std::int64_t update)
      : index(static_cast<double>(update - 2)),
        warmup(static_cast<double>(std::max<std::int64_t>(2, schedule.warmup_num_steps))),
        total(static_cast<double>(schedule.total_num_steps)),
        type(schedule.warmup_type) {}

  bool warming_up() const { return index < warmup; }
  double decay_steps() const { return std::max(1.0, total - warmup); }
  /// From 0 to 1.
  double warmth() const {
    if (index <= 0) return 0;
    if (!warming_up()) return 1;
    return type == WarmupType::log ? std::log(index + 1) / std::log(warmup) : index / warmup;
  }

  double index;
  double warmup;
  double total;
  WarmupType type;
};

double between(double low, double high, double fraction) { return low + (high - low) * fraction; }

double warmup_rate(const ScheduleSettings& schedule, double lr, const WarmupClock& clock) {
  const bool decaying = schedule.type == ScheduleType::warmup_decay && !clock.warming_up();
  const double fraction =
      decaying ? std::max(0.0, (clock.total - clock.index) / clock.decay_steps()) : clock.warmth();
  return between(schedule.warmup_min_lr, schedule.warmup_max_lr.value_or(lr), fraction);
}

double cosine_ratio(const ScheduleSettings& schedule, const WarmupClock& clock) {
  if (clock.index < 0) return 0;
  if (clock.warming_up()) return between(schedule.warmup_min_ratio, 1, clock.warmth());
  const double progress = std::min(1.0, (clock.index - clock.warmup + 1) / clock.decay_steps());
  return between(schedule.cos_min_ratio, 1, (1 + std::cos(std::numbers::pi * progress)) / 2);
}

double range_test_rate(const RangeTestSettings& test, std::int64_t update) {
  const double intervals = static_cast<double>(update - 1) / static_cast<double>(test.step_size);
  return test.min_lr * (1 + test.step_rate * (test.staircase ? std::floor(intervals) : intervals));
}

/// `steps / length`, rounded down to one of `stairs` levels if there are any.
double cycle_height(double steps, double length, std::int64_t stairs) {
  if (stairs == 0) return steps / length;
  const auto levels = static_cast<double>(stairs);
  return std::floor(steps * levels / length) / levels;
}

bool has_betas(OptimizerType type) {
  return type == OptimizerType::adam || type == OptimizerType::adamw ||
         type == OptimizerType::lion || type == OptimizerType::lamb;
}

Rates one_cycle_rates(const OneCycleSettings& cycle, OptimizerType optimizer, std::int64_t update) {
  const auto done = static_cast<double>(update - 1);
  const auto rise = static_cast<double>(cycle.first_step_size);
  const auto fall = static_cast<double>(cycle.second_step_size.value_or(cycle.first_step_size));

  double height = 0;
  double decay_intervals = 0;
  if (done >= rise + fall) {
    if (cycle.decay_step_size > 0) {
      decay_intervals = (done - rise - fall) / static_cast<double>(cycle.decay_step_size);
    }
  } else if (done <= rise) {
    height = cycle_height(done, rise, cycle.first_stair_count);
  } else {
    height = cycle_height(rise + fall - done, fall,
                          cycle.second_stair_count.value_or(cycle.first_stair_count));
  }

  Rates rates{.lr = between(cycle.min_lr, cycle.max_lr, height) /
                    (1 + cycle.decay_lr_rate * decay_intervals)};
  if (cycle.cycle_momentum && has_betas(optimizer)) {
    rates.beta1 = update == 1 ? cycle.min_momentum
                              : between(cycle.max_momentum, cycle.min_momentum, height) *
                                    (1 + cycle.decay_momentum_rate * decay_intervals);
    rates.beta2 = 0.99;
  }
  return rates;
}

}  // namespace

Rates rates_at(const ScheduleSettings& schedule, const OptimizerSettings& optimizer,
               std::int64_t update) {
  switch (schedule.type) {
    case ScheduleType::constant:
      break;
    case ScheduleType::warmup:
    case ScheduleType::warmup_decay:
      return {.lr = warmup_rate(schedule, optimizer.lr, {schedule, update})};
    case ScheduleType::warmup_cosine:
      return {.lr = optimizer.lr * cosine_ratio(schedule, {schedule, update})};
    case ScheduleType::one_cycle:
      return one_cycle_rates(schedule.one_cycle, optimizer.type, update);
    case ScheduleType::range_test:
      return {.lr = range_test_rate(schedule.range_test, update)};
  }
  return {.lr = optimizer.lr};
}

}  // namespace zerort
