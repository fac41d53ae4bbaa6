#pragma once

#include <optional>
#include <vector>

#include "optimizer/loss_scaler.hpp"
#include "optimizer/optimizer.hpp"
#include "runtime/step/scopes.hpp"

namespace zerort {

/// The step of docs/training.md. Its stages are numbered as there, and each is collective.
class Step {
 public:
  struct Parts {
    const Job& job;
    const Streams& streams;
    Connections& connections;
    Timeline& timeline;
    BatchClock& clock;
    StepFailure& failure;
    DiskFailure& disk_failure;
    Scopes& scopes;
    BackwardPass& pass;
    GradientSums& sums;
    Optimizer& optimizer;
    LossScaler& loss_scaler;
    WeightGatherer& gatherer;
  };
  enum class Position : std::uint8_t {
    between_steps,
    in_backward_pass,
    between_micro_batches,
    gradients_finished
  };

  explicit Step(const Parts& parts) : parts_(parts) {}

  /// 1. Adds the micro-batch's last gradients into the sums. True at a boundary.
  bool end_micro_batch(const StepOptions& options);
  /// 2. Returns the norm.
  double agree_on_norm();
  /// 3 and 4. Updates the weights, unless the gradient is not finite.
  /// `rule` is the caller's, or empty for the config's.
  StepResult apply(Stream stream, const PieceVisitor& rule = {});
  StepResult discard();

  Position position() const;
  bool gradients_finished() const { return gradient_.has_value(); }
  /// What turns a rank's own sums of the micro-batches so far into their mean. `alone` asks no
  /// peer, and so counts the micro-batches that were skipped too.
  double scale_so_far(bool alone);
  /// The same for sums that have been reduced. Local once the gradients are finished.
  double scale_of_reduced_sums();
  /// Local. The caller is about to write the parameter's gradient.
  void prepare_edit(std::size_t parameter);

 private:
  /// What the ranks have agreed on between the step's halves.
  struct FinishedGradient {
    double scale = 0;  ///< The gradient is the sum times this.
    double norm = 0;   ///< Infinite if any sum is not finite.
    bool has_data = true;
    std::vector<bool> unused;  ///< By parameter: no rank used it, and it is set to be skipped then.
    bool edited = false;       ///< On this rank, since the norm was taken.
  };
  struct Totals;

  std::int64_t checked_tokens(std::optional<std::int64_t> tokens);
  std::int64_t own_tokens() const;
  double averaging_scale(std::int64_t tokens, std::int64_t skipped) const;
  void all_reduce(const Tag& tag, std::span<std::int64_t> counts);
  Totals add_up_totals();
  void barrier_before_update(std::string_view action);
  void update_by(const PieceVisitor& rule, double clip, std::span<const std::size_t> parameters,
                 Stream stream);
  void average_in_place();
  StepResult describe(bool skipped) const;
  StepResult conclude(const StepResult& result);
  void start_next(bool skipped);

  const Parts parts_;
  std::optional<FinishedGradient> gradient_;
};

}  // namespace zerort
