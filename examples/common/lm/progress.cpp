#include "common/lm/progress.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <string>

namespace lm {
namespace {

using Seconds = std::chrono::duration<double>;

/// Such as 1:02:03 or 2:03.
std::string as_clock(double seconds) {
  const auto whole = std::llround(seconds);
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

}  // namespace

ProgressLog::ProgressLog(const zerort::World& world, const Job& job, const zerort::Engine& engine)
    : engine_(engine),
      speaks_(world.rank() == 0),
      steps_(job.options.steps),
      tokens_per_step_(engine.micro_batches_per_step() * engine.micro_batch_size() * job.context),
      first_step_(engine.progress().steps + 1) {
  if (!speaks_) return;
  fmt::print("Model: {} in {}\n", job.description, name_of(job.config.dtype()));
  fmt::print("Data:  {}, {} tokens\n", job.corpus.name(), job.corpus.tokens().size());
  fmt::print("Step:  {} x {} sequences of {} tokens, at stage {} on {} data x {} tensor ranks\n\n",
             engine.micro_batches_per_step(), engine.micro_batch_size(), job.context,
             job.config.stage(), engine.data_group().size(), engine.tensor_group().size());
  std::fflush(stdout);
}

void ProgressLog::add(const zerort::StepResult& result, double loss) {
  constexpr std::int64_t kLines = 20;
  constexpr std::chrono::seconds kLongestSilence(30);
  if (result.step == first_step_) first_step_end_ = Clock::now();
  stretch_.steps += 1;
  stretch_.skipped += result.skipped ? 1 : 0;
  stretch_.loss += loss;
  const bool due = result.step == first_step_ || result.step == steps_ ||
                   result.step % std::max<std::int64_t>(1, steps_ / kLines) == 0 ||
                   Clock::now() - stretch_.start > kLongestSilence;
  if (!due) return;
  if (speaks_) print(result);
  stretch_ = {};
}

void ProgressLog::print(const zerort::StepResult& last) const {
  const auto steps = static_cast<double>(stretch_.steps);
  const double tokens = steps * static_cast<double>(tokens_per_step_);
  fmt::print("step {:>{}}/{}  loss {:.4f}  lr {:.2e}  norm {:5.2f}  ", last.step,
             fmt::formatted_size("{}", steps_), steps_, stretch_.loss / steps, last.lr,
             last.grad_norm);
  fmt::print("{:6.0f} tokens/s  engine {:.1f} MiB/rank  {:3.0f} s",
             tokens / Seconds(Clock::now() - stretch_.start).count(),
             static_cast<double>(engine_.memory().total.peak_bytes) / (1 << 20),
             Seconds(Clock::now() - start_).count());
  if (last.step < steps_) fmt::print("  {} left", as_clock(seconds_left(last.step)));
  if (stretch_.skipped > 0) fmt::print("  ({} skipped)", stretch_.skipped);
  fmt::print("\n");
  std::fflush(stdout);
}

double ProgressLog::seconds_left(std::int64_t step) const {
  const Seconds each = step == first_step_
                           ? Seconds(first_step_end_ - start_)
                           : Seconds(Clock::now() - first_step_end_) / (step - first_step_);
  return (each * (steps_ - step)).count();
}

}  // namespace lm
