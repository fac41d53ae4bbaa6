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
    /// By parameter. Fewer for one that was skipped as unused, and none for a frozen one.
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
  /// Local, and again whenever parameters have been frozen or unfrozen. Only Lamb and Muon need any
  /// memory.
  void allocate(const Allocator& allocator);

  /// Of the next update, before any group's scale. Under Muon it is that of the matrices.
  double learning_rate() const { return next_settings(parts_.settings.optimizer.type).lr; }
  /// Collective. The gradient is the sum times `gradient_factor`, and the sums are spent
  /// afterwards.
  void update(double gradient_factor, std::span<const std::size_t> parameters, Stream stream);
  /// For a plan. Moves the tiles that update() would, but for the orthogonalizer's, and no more.
  void rehearse(std::span<const std::size_t> parameters);
  /// Local. update() with a rule of the caller's, where the sums are the gradient itself.
  void update_with(const PieceVisitor& rule, std::span<const std::size_t> parameters,
                   Stream stream);
  /// Local. Shows the caller its pieces, and with `edits` keeps what it makes of their masters.
  void visit(const PieceVisitor& visitor, bool edits, std::span<const std::size_t> parameters,
             Stream stream);
  /// Collective, after either of those two has stopped part-way on some rank. Gives all the ranks
  /// that keep a piece the first one's master and states.
  void agree_on_copies(std::span<const std::size_t> parameters, Stream stream);

  void set_group(std::span<const std::size_t> parameters, const GroupSettings& settings);
  void set_updates(std::size_t parameter, std::int64_t updates);
  /// What the ranks must agree on before an update.
  std::string describe_next() const;

  /// Null unless the rule is Muon.
  Orthogonalizer* orthogonalizer() { return orthogonalizer_ ? &*orthogonalizer_ : nullptr; }

  Counters counters;
  /// By parameter: whether training has ever changed it. Unlike its count, this outlasts freezing.
  std::vector<bool> trained;

 private:
  OptimizerType type_for(std::size_t parameter) const;
  Rounding rounding_for(const Tile& tile) const;
  OptimizerSettings next_settings(OptimizerType type) const;
  UpdateStep step_for(std::size_t parameter) const;
  TileAccess access_for(const Rule& rule) const;
  void run(const Rule& rule, double gradient_factor, std::span<const std::size_t> parameters,
           Stream stream);

  void show_pieces(const PieceVisitor& visitor, bool edits, bool with_gradient,
                   std::span<const std::size_t> parameters, Stream stream);
  // Each finishes the update of parameters whose directions are in their sums.
  void step_by_trust_ratio(const std::vector<std::size_t>& parameters, Stream stream);
  void step_orthogonally(const std::vector<std::size_t>& parameters, Stream stream);

  const OptimizerParts parts_;
  // For state that is kept on the host's side.
  CpuDevice host_{false};
  CpuUpdateKernels host_updates_{host_, parts_.connections.everyone().threads()};
  std::vector<GroupSettings> groups_;  // By parameter.
  bool set_from_loop_ = false;         // Any of those, or a count.
  Allocator allocator_;
  Buffer decoded_;  // Masters as plain floats, once the caller has asked for pieces.
  std::optional<TensorNorms> norms_;
  std::optional<Orthogonalizer> orthogonalizer_;
};

}  // namespace zerort
