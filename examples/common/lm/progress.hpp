#pragma once

#include <chrono>
#include <cstdint>
#include <zerort/zerort.hpp>

#include "common/lm/job.hpp"

namespace lm {

/// Rank 0's lines on standard output: the job, then some twenty lines over the run, and more
/// if it is slow.
class ProgressLog {
 public:
  ProgressLog(const zerort::World& world, const Job& job, const zerort::Engine& engine);

  /// A line gives the mean loss and the speed since the line before.
  void add(const zerort::StepResult& result, double loss);

 private:
  using Clock = std::chrono::steady_clock;

  /// What has happened since the last line.
  struct Stretch {
    Clock::time_point start = Clock::now();
    std::int64_t steps = 0;
    std::int64_t skipped = 0;
    double loss = 0;
  };

  void print(const zerort::StepResult& last) const;
  double seconds_left(std::int64_t step) const;

  const zerort::Engine& engine_;
  bool speaks_;
  std::int64_t steps_;
  std::int64_t tokens_per_step_;
  Clock::time_point start_ = Clock::now();
  /// This process's first step, which is slower than the rest, and when that ended.
  std::int64_t first_step_;
  Clock::time_point first_step_end_;
  Stretch stretch_;
};

}  // namespace lm
