#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/gradients/backward_pass.hpp"
#include "runtime/weights/weight_gatherer.hpp"

namespace zerort {

/// What a scope was opened for.
struct Visit {
  std::optional<std::size_t> unit;  ///< None stands for the whole model.
  bool backward = false;
  bool operator==(const Visit&) const = default;
};

/// Opens and closes the caller's scopes.
///
/// At stage 3 the peers wait in each of them. So when an exception cuts a rank's pass short and it
/// goes straight to step(), this plays the rest of the pass for it, as the last pass went.
class Scopes {
 public:
  Scopes(const Job& job, StepFailure& failure, BackwardPass& pass, WeightGatherer& gatherer)
      : job_(job), failure_(failure), pass_(pass), gatherer_(gatherer) {}

  /// Collective at stage 3.
  void open(const Visit& visit, Stream stream);
  /// Collective at stage 3.
  void begin_backward();
  /// Collective.
  void end_backward();
  // None of these four communicates.
  /// The caller has closed the scope.
  void leave(const Visit& visit, Stream stream);
  /// An exception has dropped the scope.
  void abandon(const Visit& visit, Stream stream);
  /// The caller has given up, and may open nothing more.
  void give_up();
  /// The caller goes on with its pass, and so no longer needs it played.
  void carry_on();
  /// Collective at stage 3.
  void end_pass(Stream stream);

 private:
  enum class Action : std::uint8_t { open, close, begin_backward, end_backward };
  struct Move {
    Visit visit;
    Action action;
    bool operator==(const Move&) const = default;
  };

  void close(const Visit& visit, Stream stream);
  void put_off(const Visit& visit, Stream stream);
  void note(const Move& move);
  void play_the_rest(Stream stream);
  std::vector<Move> declared_order() const;

  const Job& job_;
  StepFailure& failure_;
  BackwardPass& pass_;
  WeightGatherer& gatherer_;
  std::vector<Move> this_pass_;
  std::optional<std::vector<Move>> last_pass_;
  /// Still open, innermost first: peers may close them in another order than the exception did.
  std::vector<std::pair<Visit, Stream>> abandoned_;
  int last_backward_passes_ = 0;
  bool cut_short_ = false;
};

}  // namespace zerort
