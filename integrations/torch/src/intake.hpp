#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>

#include "rewinder.hpp"

namespace zerort {

/// Gives one trainer's engine the gradients of one backward pass, each as soon as it is whole.
///
/// A reduction may wait for peers, and only its own engine orders it among the gathers. So until
/// begin(), which comes when no other engine has anything left to do, none starts between scopes.
class TorchIntake {
 public:
  explicit TorchIntake(TorchState& trainer);
  ~TorchIntake();
  TorchIntake(const TorchIntake&) = delete;
  TorchIntake& operator=(const TorchIntake&) = delete;

  TorchState& trainer() const { return trainer_; }

  /// This graph is about to run, from a loss times `scale`. Without this, gradients are dropped.
  void expect(const TorchGraph& graph, double scale);
  /// Autograd has added to the weight's `.grad`.
  void receive(TorchWeight& weight);
  /// `node` is about to run, or with none, all have.
  void pass(std::optional<std::uint64_t> node);
  /// Drops what has not been given.
  void give_up();

  bool begun() const { return begun_; }
  /// Collective.
  void begin(const TorchRewinder& rewinder);

 private:
  bool may_give() const;
  void give(TorchWeight& weight);

  TorchState& trainer_;
  /// What gradients are multiplied by, to have this engine's loss scale. None if they are dropped.
  std::optional<double> factor_;
  /// The gradients that are not given as they come, each with the last node that may add to it.
  std::map<TorchWeight*, std::uint64_t, std::greater<>> held_;
  /// The same node for each weight outside the units.
  std::map<TorchWeight*, std::uint64_t> outside_;
  bool begun_ = false;
};

}  // namespace zerort
