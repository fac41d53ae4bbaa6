#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <utility>
#include <zerort/torch.hpp>

#include "aliases.hpp"
#include "graph.hpp"

namespace zerort {

/// A module's parameter, whose memory is the engine's.
///
/// Autograd saves views of a weight, such as its transpose, and each has the storage in common with
/// it. So it is the storage's pointer that follows the engine's buffers: set_data() would leave
/// those views on memory that by then holds another unit.
class TorchWeight {
 public:
  TorchWeight(std::string name, at::Tensor tensor, Parameter handle, DType type, bool frozen);

  const std::string& name() const { return name_; }
  const at::Tensor& tensor() const { return tensor_; }
  Parameter handle() const { return handle_; }
  bool frozen() const { return frozen_; }
  void set_frozen(bool frozen) {
    if (std::exchange(frozen_, frozen) != frozen) tensor_.set_requires_grad(!frozen);
  }

  /// Drops the tensor's own values, which the engine has at `version`. Reading it is an error until
  /// show().
  void attach(c10::Device device, std::int64_t version);
  /// Whether a view that is older than attach() may pass gradients to it.
  bool was_in_graph() const { return was_in_graph_; }
  void set_aliases(TorchAliases aliases) { aliases_ = std::move(aliases); }
  /// Gives the tensor its own copy, if it is being shown.
  void detach() noexcept;

  /// These nest, since a tied weight is in several scopes.
  void show(const Scope& scope);
  void hide();

  // These three take Engine::version(). Between them they let autograd refuse a graph that has
  // saved the weight's earlier values.

  /// A forward pass is using the weight.
  void note_use(std::int64_t version);
  /// The engine may have changed it just now.
  void note_step(std::int64_t version);
  /// This graph is about to run.
  void note_backward(std::int64_t version, NodeRange graph);

  /// An operation is using the weight while autograd is not recording.
  void note_unrecorded_use();
  /// The oldest of the graph's custom functions that may have made such a use.
  std::optional<std::uint64_t> first_caller_in(const TorchGraph& graph) const;

  /// Throws InputError if the program has written to the tensor, replaced it, or frozen or unfrozen
  /// it in only one of LibTorch and the engine.
  void check_untouched(bool frozen_in_engine);

 private:
  /// Whether the version is a new one.
  bool follow(std::int64_t version);
  void invalidate_graphs();
  void point_at(const void* data);
  void forbid(const std::string& reason);

  std::string name_;
  at::Tensor tensor_;
  Parameter handle_;
  DType type_;
  bool frozen_;
  bool was_in_graph_ = false;
  c10::intrusive_ptr<c10::StorageImpl> storage_;
  int scopes_ = 0;
  TorchAliases aliases_;
  std::int64_t tensor_version_ = 0;
  std::int64_t engine_version_ = 0;
  /// The next node's number at the last use of `engine_version_`.
  std::optional<std::uint64_t> last_use_;
  /// The engine changed the weight while one of these nodes was the next, and after a use.
  std::optional<NodeRange> change_;
  /// The latest of them, each as its thread and the next node's number.
  std::deque<std::pair<std::uint64_t, std::uint64_t>> unrecorded_uses_;
};

}  // namespace zerort
