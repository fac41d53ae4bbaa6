#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "optimizer/cpu/cpu_update_kernels.hpp"
#include "optimizer/orthogonalizer.hpp"
#include "optimizer/parts.hpp"
#include "optimizer/tensor_norms.hpp"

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
    /// Set from the loop, or by a checkpoint of a loop that set one.
    std::optional<double> lr;
    /// This job's own loop has set it, so no load changes it.
    bool lr_is_from_loop = false;
  };

  /// Collective.
  explicit Optimizer(OptimizerParts parts);
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  /// Local. Only Lamb and Muon need any memory.
  void allocate(const Allocator& allocator);

  /// Of the next update, before any group's scale. Under Muon it is that of the matrices.
  double learning_rate() const { return next_settings(parts_.settings.optimizer.type).lr; }
  /// Collective. The gradient is the sum times `gradient_factor`, and the sums are spent
  /// afterwards.
  void update(double gradient_factor, std::span<const std::size_t> parameters, Stream stream);
  /// Null unless the rule is Muon.
  Orthogonalizer* orthogonalizer() { return orthogonalizer_ ? &*orthogonalizer_ : nullptr; }

  Counters counters;

 private:
  OptimizerType type_for(std::size_t parameter) const;
  Rounding rounding_for(const Tile& tile) const;
  OptimizerSettings next_settings(OptimizerType type) const;
  UpdateStep step_for(std::size_t parameter) const;
  void run(const Rule& rule, double gradient_factor, std::span<const std::size_t> parameters,
           Stream stream);

  // Each finishes the update of parameters whose directions are in their sums.
  void step_by_trust_ratio(const std::vector<std::size_t>& parameters, Stream stream);
  void step_orthogonally(const std::vector<std::size_t>& parameters, Stream stream);

  const OptimizerParts parts_;
  // For state that is kept on the host's side.
  CpuDevice host_{false};
  CpuUpdateKernels host_updates_{host_, parts_.connections.everyone().threads()};
  std::optional<TensorNorms> norms_;
  std::optional<Orthogonalizer> orthogonalizer_;
};

}  // namespace zerort
