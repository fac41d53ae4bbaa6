#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "memory/model_state.hpp"
#include "optimizer/update_kernels.hpp"

namespace zerort {

/// Updates the pieces whose state this rank holds, and writes their new weights.
class Optimizer {
 public:
  /// What a checkpoint needs besides the moments.
  struct Counters {
    /// Applied updates, which the schedule follows.
    std::int64_t updates = 0;
    /// By parameter. Fewer, for one that was skipped as unused.
    std::vector<std::int64_t> parameter_updates;
    /// Set from the loop.
    std::optional<double> lr;
  };

  Optimizer(const Settings& settings, const ModelSpec& model, const Plan& plan,
            const ModelState& state, UpdateKernels& kernels);

  /// Of the next update, before any group's scale.
  double learning_rate() const { return next_settings().lr; }
  /// The gradient is the sum times `gradient_factor`. `left_out` is by parameter.
  void update(double gradient_factor, const std::vector<bool>& left_out, Stream stream);

  Counters counters;

 private:
  OptimizerSettings next_settings() const;
  UpdateTask task_for(std::size_t piece) const;

  const Settings& settings_;
  const ModelSpec& model_;
  const Plan& plan_;
  const ModelState& state_;
  UpdateKernels& kernels_;
};

}  // namespace zerort
