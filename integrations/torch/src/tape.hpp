#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <vector>
#include <zerort/torch.hpp>

#include "graph.hpp"

namespace zerort {

/// One of a unit's scopes, from its opening to its closing.
struct TorchVisit {
  std::size_t unit = 0;
  Stream stream;
  /// Whether autograd was recording.
  bool recorded = false;
  std::uint64_t thread = 0;
  /// The nodes that need the unit's weights.
  NodeRange nodes;
  /// The thread's ticks, which come in the same order on every rank.
  std::uint64_t entered = 0;
  std::uint64_t left = 0;
};

/// Where, among autograd's nodes, a module has visited its units. C++ modules have no hooks, so
/// this is how a backward pass knows what to gather.
///
/// Visits are chosen a forward pass at a time, so that ranks whose graphs leave out different units
/// still open the same scopes.
class TorchTape {
 public:
  TorchVisit enter(std::size_t unit, Stream stream, bool recorded);
  void leave(TorchVisit visit);
  /// The visits since the tick `start` now all belong to one node.
  void merge(std::uint64_t start, std::uint64_t node);

  /// The forward passes that still wait for their first backward pass will get none.
  void stop_waiting();

  enum class Purpose : std::uint8_t {
    own_backward,  ///< Its trainer's backward(), which takes every pass that waits, needed or not.
    other_backward,  ///< Another trainer's.
    autograd         ///< The program's own call, such as autograd::grad().
  };
  /// The visits of the forward passes that `graph` has nodes in, and those that its custom
  /// functions made without recording. After a trainer's backward pass, they no longer wait.
  std::vector<TorchVisit> select(const TorchGraph& graph, Purpose purpose);

 private:
  /// A new one begins when the module comes back to the unit that began the last.
  struct ForwardPass {
    std::size_t first_unit = 0;
    std::uint64_t began = 0;
    std::vector<TorchVisit> visits;
  };

  void retire(ForwardPass pass);

  std::vector<ForwardPass> waiting_;
  /// The latest of the others, which a second backward pass may need.
  std::deque<ForwardPass> retired_;
  std::size_t retired_visits_ = 0;
  /// Those of an evaluation, or of a custom function that will run them again. Only a graph tells.
  std::deque<TorchVisit> unrecorded_;
  int depth_ = 0;
};

}  // namespace zerort
