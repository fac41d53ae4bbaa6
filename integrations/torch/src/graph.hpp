#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <utility>
#include <zerort/torch.hpp>

namespace zerort {

/// The number that autograd will give the next node that this thread records.
std::uint64_t next_node_number();
/// Each thread numbers its own nodes, and this is how they name it.
std::uint64_t thread_number();

/// Above every node's number. Autograd gives it to a leaf's accumulator, to run that first.
constexpr std::uint64_t kBeforeAnyNode = std::numeric_limits<std::uint64_t>::max();

/// The numbers of some nodes, from `first` to just before `end`.
struct NodeRange {
  std::uint64_t first = 0;
  std::uint64_t end = 0;
};

/// The nodes that a loss depends on.
class TorchGraph {
 public:
  using BeforeNode = std::function<void(std::uint64_t)>;

  /// It has none if the loss is undefined, or requires no gradient.
  explicit TorchGraph(const at::Tensor& loss);
  /// The nodes that autograd is about to run, while it is at the first.
  static TorchGraph running();
  /// From within such a node. `call` comes after the last, unless one throws.
  static void call_after_running(std::function<void()> call);

  NodeRange range() const { return range_; }
  std::uint64_t root_number() const { return root_number_; }
  bool has_any(std::uint64_t thread, NodeRange numbers) const;
  /// The number of the oldest node that takes this leaf, if the loss depends on it.
  std::optional<std::uint64_t> first_use(const at::Tensor& leaf) const;
  /// The custom function whose forward() may have been running, unrecorded, while `next` was the
  /// thread's next number.
  std::optional<std::uint64_t> caller_at(std::uint64_t thread, std::uint64_t next) const;

  /// For as long as `call` lives, it gets the number of each node but the leaves' before that runs.
  void call_before_each_node(const std::weak_ptr<const BeforeNode>& call) const;

 private:
  TorchGraph() = default;
  void walk(torch::autograd::Node* root, const std::function<bool(torch::autograd::Node*)>& runs);

  NodeRange range_{kBeforeAnyNode, 0};
  std::uint64_t root_number_ = kBeforeAnyNode;
  at::Tensor loss_;
  /// Each with the number of the oldest node that takes its result.
  std::unordered_map<torch::autograd::Node*, std::uint64_t> nodes_;
  /// All but the leaves', by thread and number: whether it is a custom function's.
  std::map<std::pair<std::uint64_t, std::uint64_t>, bool> custom_;
};

/// Runs the backward pass of the loss times `scale` on this thread, from the newest node to the
/// oldest. A leaf's gradient is accumulated as soon as it is whole.
void differentiate(const at::Tensor& loss, double scale);

/// Whether a tensor that was computed from the leaf, such as a view, still passes gradients to it.
bool is_in_graph(const at::Tensor& leaf);

/// Has `take` called whenever autograd has added to the leaf's `.grad`.
void take_gradients(const at::Tensor& leaf, std::function<void()> take);
void stop_taking_gradients(const at::Tensor& leaf);
/// A leaf has room for one such hook.
bool gradients_are_taken(const at::Tensor& leaf);

/// Has `note` called whenever an operation takes the leaf, whether or not autograd is recording.
/// The leaf loses its `.grad`, and keeps its hooks.
void watch_uses(const at::Tensor& leaf, std::function<void()> note);
void stop_watching_uses(const at::Tensor& leaf);

}  // namespace zerort
