#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "state.hpp"

namespace zerort {

/// Plays backwards the visits that a graph needs, on whichever trainers' tapes they are: leaving a
/// unit opens its scope again, and entering it closes that.
class TorchRewinder {
 public:
  /// `takers` are the trainers that take the gradients.
  TorchRewinder(const TorchGraph& graph, std::span<TorchState* const> takers);
  ~TorchRewinder();
  TorchRewinder(const TorchRewinder&) = delete;
  TorchRewinder& operator=(const TorchRewinder&) = delete;

  /// For a node that is about to run. If no trainer has started its graph, this rewinds for it.
  static void follow_autograd();

  bool has_takers() const { return has_takers_; }
  /// Collective. Makes the next move that comes before `node` runs, or with none, the next of all.
  /// False if there is no such move.
  bool move_towards(std::optional<std::uint64_t> node);
  /// Those that are left, as Engine::expect_gradient() counts them, if they are all one trainer's.
  std::int64_t moves_before(std::uint64_t node) const;
  /// Whether the moves that are left are all this trainer's.
  bool left_alone(const TorchState& trainer) const;

 private:
  struct Replay {
    std::shared_ptr<TorchState> trainer;
    TorchVisit visit;
    /// Closing a backward scope ends the unit's gradients, so only its earliest visit gets one.
    bool backward = false;
    std::shared_ptr<BoundScope> scope;
    /// With create_graph, the new nodes need the weights in their turn.
    std::optional<TorchVisit> taped;
  };
  struct Move {
    Replay* replay = nullptr;
    bool opens = false;

    std::uint64_t node() const {
      return opens ? replay->visit.nodes.end : replay->visit.nodes.first;
    }
    std::uint64_t tick() const { return opens ? replay->visit.left : replay->visit.entered; }
  };

  void merge_unrecorded_visits();
  void choose_backward_scopes(std::span<TorchState* const> takers);
  static void stop_taping(Replay& replay);

  bool has_takers_;
  bool taping_;
  std::vector<Replay> replays_;
  std::vector<Move> moves_;  // The next is the last.
};

}  // namespace zerort
