#pragma once

#include <cstdint>
#include <memory>
#include <vector>
#include <zerort/torch.hpp>

namespace zerort {

class TorchRewinder;

/// What the trainers on one thread have in common. Autograd numbers its nodes for each thread, and
/// one graph may pass through the modules of several trainers.
class TorchThreadRecord {
 public:
  static TorchThreadRecord& current();

  /// The trainer is about to put a visit on its tape. From now on, a call that the program makes to
  /// autograd on this thread gathers the units that it needs.
  void join(TorchState& trainer);
  /// Those that have joined, in that order.
  std::vector<std::shared_ptr<TorchState>> trainers();

  std::uint64_t tick() { return ++ticks_; }
  /// TorchTape::merge(), for each trainer.
  void merge_visits(std::uint64_t start, std::uint64_t node);

  /// Of the backward pass under way.
  std::weak_ptr<TorchRewinder> rewinder;
  /// The trainer whose generate() is running.
  const TorchState* generating = nullptr;

 private:
  std::vector<std::weak_ptr<TorchState>> trainers_;
  std::uint64_t ticks_ = 0;
  bool watching_ = false;
};

}  // namespace zerort
