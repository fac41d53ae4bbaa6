#pragma once

#include <list>
#include <optional>
#include <string_view>

#include "base/log.hpp"
#include "comm/consensus.hpp"
#include "optimizer/loss_scaler.hpp"
#include "runtime/reports/monitors/means.hpp"
#include "runtime/step/batch_clock.hpp"

namespace zerort {

/// Carries out `tensorboard` and `csv_monitor`, as rank 0's config has them. Every rank records,
/// and rank 0 writes. A file that cannot be written is a warning, since curves are not worth a run.
class Monitors {
 public:
  Monitors(const Settings& settings, const Log& log, const LossScaler& loss_scaler)
      : settings_(settings), log_(log), loss_scaler_(loss_scaler) {}
  Monitors(const Monitors&) = delete;
  Monitors& operator=(const Monitors&) = delete;
  /// Rank 0 writes what it alone has recorded since the last step.
  ~Monitors();

  /// Collective. Makes the folders.
  void start(Transport& everyone);
  bool on() const { return on_; }

  /// Throws InputError for a bad name even when off, so that no config makes a program fail.
  void record(const BatchClock& clock, std::string_view name, double value);
  void record_loss(double loss);

  /// Before the clock counts it.
  void end_micro_batch(const BatchClock& clock, std::optional<std::int64_t> tokens);
  /// Collective. Brings all that has been recorded to rank 0.
  void collect(Transport& everyone);
  /// After the update.
  void end_step(const BatchClock& clock, double norm, double next_rate, const TimeReport& times);

 private:
  struct Output {
    Output(std::string_view key, const MonitorSettings& settings,
           std::unique_ptr<PointWriter> format);

    std::string_view block;
    JobFolder folder;
    std::unique_ptr<PointWriter> writer;
    std::uint64_t failures = 0;
  };

  void open(std::string_view block, const MonitorSettings& settings,
            std::unique_ptr<PointWriter> writer);
  std::int64_t samples_before_step(const BatchClock& clock);
  void add_times(std::int64_t samples, const TimeReport& times);
  void write();

  const Settings& settings_;
  const Log& log_;
  const LossScaler& loss_scaler_;
  bool on_ = false;
  std::list<Output> outputs_;  ///< Rank 0's.
  Means means_;
  std::optional<double> loss_;  ///< Of the present micro-batch.
  std::int64_t samples_before_step_ = 0;
  TimeReport times_before_step_;
};

}  // namespace zerort
