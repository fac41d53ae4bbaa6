#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <unordered_map>
#include <zerort/torch.hpp>

namespace zerort {

/// The number that autograd will give the next node that this thread records.
std::uint64_t next_node_number();

/// The numbers of some nodes, from `first` to just before `end`.
struct NodeRange {
  std::uint64_t first = 0;
  std::uint64_t end = 0;
};

/// The nodes that a loss depends on.
class TorchGraph {
 public:
  /// The backward pass starts from the loss times `scale`.
  TorchGraph(const at::Tensor& loss, double scale);

  NodeRange range() const { return range_; }

  /// The number of the oldest node that takes this leaf, if the loss depends on it.
  std::optional<std::uint64_t> first_use(const at::Tensor& leaf) const;
  /// Runs the backward pass on this thread, from the newest node to the oldest. A leaf's gradient
  /// is accumulated as soon as it is whole. `before`, if there is one, gets each other node's
  /// number.
  void backward(const std::function<void(std::uint64_t)>& before) const;

 private:
  at::Tensor loss_;
  NodeRange range_;
  /// Each with the number of the oldest node that takes its result.
  std::unordered_map<torch::autograd::Node*, std::uint64_t> nodes_;
};

/// Has `take` called with the leaf's gradient, which `.grad` then no longer holds.
void take_gradients(const at::Tensor& leaf, std::function<void(const at::Tensor&)> take);
void stop_taking_gradients(const at::Tensor& leaf);
/// A leaf has room for one such hook.
bool gradients_are_taken(const at::Tensor& leaf);

/// Has `note` called whenever an operation takes the leaf while autograd is recording. The leaf
/// loses its `.grad`, and keeps its hooks.
void watch_uses(const at::Tensor& leaf, std::function<void()> note);
void stop_watching_uses(const at::Tensor& leaf);

}  // namespace zerort
