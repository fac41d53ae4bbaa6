#include "runtime/reports/training_log.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "memory/ledger.hpp"

namespace zerort {

void TrainingLog::start(const MemoryReport& memory, std::string_view reduction) const {
  const Settings& settings = job_.settings;
  for (const std::string& warning : settings.warnings) log_.announce(LogLevel::warning, warning);
  for (const std::string& note : settings.notes) log_.announce(LogLevel::info, note);
  std::int64_t trainable = 0;
  for (const ParameterSpec& parameter : job_.model.parameters) {
    if (parameter.trainable()) trainable += parameter.elements();
  }
  const int tensor_ranks = job_.groups.tensor.size;
  log_.announce(
      LogLevel::info,
      fmt::format("stage {} on {}{} {} rank(s), {} trainable {} parameters{}, {} on this rank",
                  settings.zero.stage, job_.groups.data.size,
                  tensor_ranks > 1 ? fmt::format(" data x {} tensor", tensor_ranks) : "",
                  name_of(settings.device), trainable, name_of(settings.dtype),
                  settings.state == StateKind::compact ? " with compact state" : "",
                  format_bytes(memory.total.current_bytes)));
  std::vector<std::string> offloaded;
  for (const auto& [label, bytes, peak] : memory.allocated) {
    if (label.ends_with(kOnDisk) || label.starts_with("offloaded "))
      offloaded.push_back(fmt::format("{} of {}", format_bytes(bytes), label));
  }
  if (!offloaded.empty())
    log_.announce(LogLevel::info, fmt::format("this rank has {}", fmt::join(offloaded, ", ")));
  const std::string weights_on_disk = "weights" + std::string(kOnDisk);
  if (settings.zero.offload_param == Medium::disk &&
      std::ranges::count(memory.allocated, weights_on_disk, &MemoryUse::label) == 0) {
    log_.announce(LogLevel::info,
                  "zero_optimization.offload_param: no effect here; each weight either stays "
                  "gathered, or is cast from a master that is not offloaded");
  }
  if (job_.groups.copies_weights()) {
    log_.announce(LogLevel::info,
                  fmt::format("each group of {} rank(s) keeps a copy of the weights",
                              job_.groups.weights->size * tensor_ranks));
  }
  const double clip = settings.gradient_clipping;
  log_.announce(LogLevel::info,
                fmt::format("{} micro-batch(es) of {} a step, clipping {}; {}, overlap {}",
                            job_.batch.micro_batches, job_.batch.micro_batch_size,
                            clip > 0 ? fmt::format("at {}", clip) : "off", reduction,
                            job_.overlap ? "on" : "off"));
}

void TrainingLog::step(const StepResult& result, bool discarded, const Progress& progress,
                       const TimeReport& times) {
  ++steps_;
  // A dynamic loss scale finds its level by overflowing.
  const bool overflow = !std::isfinite(result.grad_norm);
  const bool lost = overflow ? !loss_scaler_.dynamic() : result.skipped && !discarded;
  // At the first, second, fourth and so on, so that a diverged run does not flood its log.
  // One overflow is no news in FP16, even with a fixed scale.
  const bool news = lost_steps_ > 0 || !overflow || job_.settings.dtype != DType::f16;
  if (lost && std::has_single_bit(++lost_steps_) && news) {
    log_.announce(
        LogLevel::warning,
        fmt::format("step {} is skipped, because {}; that makes {}, and the next warning is at {}",
                    result.step,
                    overflow ? "its gradient has a NaN or an infinity" : "no rank had any data",
                    lost_steps_, 2 * lost_steps_));
  }

  const Settings& settings = job_.settings;
  const std::int64_t period =
      settings.steps_per_print.value_or(settings.wall_clock_breakdown ? 1 : 0);
  if (period <= 0 || result.step % period != 0) return;
  std::string line = fmt::format("step {}: lr {:.4g}, gradient norm {:.4g}, {} skipped",
                                 result.step, result.lr, result.grad_norm, progress.skipped_steps);
  if (settings.dtype == DType::f16) line += fmt::format(", loss scale {}", loss_scaler_.scale());
  if (settings.wall_clock_breakdown) {
    const double ms = 1000.0 / static_cast<double>(steps_);
    line += fmt::format(
        "; mean ms a step: gather {:.2f}, reduce {:.2f}, norm {:.2f}, update {:.2f}, waiting "
        "{:.2f}",
        times.gather * ms, times.reduce * ms, times.norm * ms, times.update * ms,
        times.waiting * ms);
  }
  log_.announce(LogLevel::info, line);
}

}  // namespace zerort
