#include "runtime/reports/monitors/monitors.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/fail.hpp"
#include "base/json_node.hpp"

namespace zerort {
namespace {

constexpr std::string_view kLossSeries = "Train/Samples/train_loss";
constexpr std::string_view kNormSeries = "Train/Samples/grad_norm";
constexpr std::string_view kRateSeries = "Train/Samples/lr";
constexpr std::string_view kScaleSeries = "Train/Samples/loss_scale";
constexpr std::string_view kReduceTimeSeries = "Train/Samples/elapsed_time_ms_backward_allreduce";
constexpr std::string_view kStepTimeSeries = "Train/Samples/elapsed_time_ms_step";
constexpr std::string_view kGatherTimeSeries = "Train/Samples/elapsed_time_ms_gather";
constexpr std::string_view kWaitingTimeSeries = "Train/Samples/elapsed_time_ms_waiting";
constexpr std::string_view kOwnSeries[] = {kLossSeries,       kNormSeries,       kRateSeries,
                                           kScaleSeries,      kReduceTimeSeries, kStepTimeSeries,
                                           kGatherTimeSeries, kWaitingTimeSeries};

/// A file's name may have 255 bytes.
constexpr std::size_t kLongestSeriesName = 240;

void check_series_name(std::string_view name) {
  if (name.empty() || name.size() > kLongestSeriesName || printable(name) != name) {
    fail("record() was given the name '{}'; it must have 1 to {} bytes, and no control character",
         printable(name.substr(0, kLongestSeriesName)), kLongestSeriesName);
  }
  json_string(name);  // TensorBoard reads only UTF-8.
  if (std::ranges::count(kOwnSeries, name) > 0) {
    fail("record() was given the name '{}', which is the engine's own; {}", name,
         name == kLossSeries ? "call record_loss()" : "choose another");
  }
}

}  // namespace

Monitors::Output::Output(std::string_view key, const MonitorSettings& settings,
                         std::unique_ptr<PointWriter> format)
    : block(key),
      folder(std::filesystem::path(settings.output_path) / settings.job_name, key),
      writer(std::move(format)) {}

Monitors::~Monitors() {
  try {
    write();
  } catch (...) {  // NOLINT(bugprone-empty-catch): out of memory, or the caller's log has thrown.
  }
}

void Monitors::start(Transport& everyone) {
  const Consensus consensus(everyone);
  consensus.together("the start of the monitors", [&] {
    if (everyone.rank() != 0) return;
    open("tensorboard", settings_.tensorboard, make_event_writer());
    open("csv_monitor", settings_.csv_monitor, make_csv_writer());
  });
  on_ = consensus.gather<std::size_t>("the monitors", outputs_.size()).front() > 0;
}

void Monitors::open(std::string_view block, const MonitorSettings& settings,
                    std::unique_ptr<PointWriter> writer) {
  if (!settings.enabled) return;
  try {
    outputs_.emplace_back(block, settings, std::move(writer));
  } catch (const Error& error) {
    return log_.announce(LogLevel::warning,
                         fmt::format("{0} is off, because of {0}.output_path or job_name: {1}",
                                     block, error.what()));
  }
  const JobFolder& folder = outputs_.back().folder;
  const std::string place = fmt::format("{} writes in {}", block, folder.path().string());
  if (!folder.displaced()) return log_.announce(LogLevel::info, place);
  log_.announce(LogLevel::warning, place + ", because another engine has the folder above");
}

void Monitors::record(const BatchClock& clock, std::string_view name, double value) {
  check_series_name(name);
  if (on_) means_.add(name, samples_before_step(clock), value, 1);
}

void Monitors::record_loss(double loss) {
  if (on_) loss_ = loss_.value_or(0) + loss;
}

void Monitors::end_micro_batch(const BatchClock& clock, std::optional<std::int64_t> tokens) {
  const std::int64_t samples = samples_before_step(clock);
  const std::optional<double> loss = std::exchange(loss_, std::nullopt);
  if (loss && clock.micro_batch() && tokens.value_or(1) > 0) {
    means_.add(kLossSeries, samples, *loss, static_cast<double>(tokens.value_or(1)));
  }
}

void Monitors::collect(Transport& everyone) {
  const bool writes = !outputs_.empty();
  for (const std::string& packed :
       Consensus(everyone).gather_text("the monitors' scalars", means_.pack(), writes)) {
    means_.merge(packed);
  }
}

// As in DeepSpeed, what a step has measured lies at the samples before it, and what it has left for
// the next step lies at the samples after it.
void Monitors::end_step(const BatchClock& clock, double norm, double next_rate,
                        const TimeReport& times) {
  // A step with no data has no norm, and would put a second point on the last one.
  if (outputs_.empty() || clock.samples == samples_before_step_) return;
  means_.add(kNormSeries, samples_before_step_, norm, 1);
  means_.add(kRateSeries, clock.samples, next_rate, 1);
  if (settings_.dtype == DType::f16)
    means_.add(kScaleSeries, clock.samples, loss_scaler_.scale(), 1);
  if (settings_.wall_clock_breakdown) add_times(clock.samples, times);
  write();
}

// Between steps the clock is asked anew, since a checkpoint may have been loaded.
std::int64_t Monitors::samples_before_step(const BatchClock& clock) {
  if (clock.first_round()) samples_before_step_ = clock.samples;
  return samples_before_step_;
}

void Monitors::add_times(std::int64_t samples, const TimeReport& times) {
  const TimeReport before = std::exchange(times_before_step_, times);
  const auto add = [&](std::string_view name, double seconds) {
    means_.add(name, samples, 1000 * seconds, 1);
  };
  add(kReduceTimeSeries, times.reduce - before.reduce);
  add(kStepTimeSeries, (times.norm - before.norm) + (times.update - before.update));
  add(kGatherTimeSeries, times.gather - before.gather);
  add(kWaitingTimeSeries, times.waiting - before.waiting);
}

void Monitors::write() {
  const std::vector<Point> points = means_.take();
  if (points.empty()) return;
  for (Output& output : outputs_) {
    try {
      output.writer->write(output.folder, points);
    } catch (const Error& error) {
      // At the first, second, fourth and so on, so that a full disk does not flood the log.
      if (!std::has_single_bit(++output.failures)) continue;
      log_.announce(LogLevel::warning, fmt::format("{} has lost points of {} step(s) so far: {}",
                                                   output.block, output.failures, error.what()));
    }
  }
}

}  // namespace zerort
