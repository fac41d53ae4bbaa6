#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <vector>

#include "base/log.hpp"
#include "runtime/gradients/bucket_queue.hpp"
#include "runtime/gradients/gradient_sums.hpp"

namespace zerort {

/// Follows one micro-batch's gradients: checks each of the caller's moves, and starts each add as
/// soon as its turn comes. A call that throws InputError has changed nothing.
class BackwardPass {
 public:
  struct Parts {
    const Job& job;
    const Streams& streams;
    Transport& everyone;
    const Log& log;
    const BatchClock& clock;
    StepFailure& failure;
    GradientBuffers& buffers;
    GradientSums& sums;
  };

  explicit BackwardPass(const Parts& parts)
      : parts_(parts), queue_(parts.job.plan), entries_(parts.job.model.parameters.size()) {}

  void* lend(std::size_t parameter, Fill fill, Stream stream);
  /// Fails the step if it is an exception that drops the loan.
  void drop_loan(std::size_t parameter);
  void give_loan(std::size_t parameter, Stream stream);
  /// Takes `release` unless it throws InputError.
  void give(std::size_t parameter, const ConstView& gradient, std::function<void()>& release,
            Stream stream);
  void declare_unused(std::size_t parameter);
  /// Throws InputError if this rank has given a gradient in this micro-batch.
  void check_nothing_given(std::string_view call) const;
  /// The parameter has no backward scope, and its gradient comes within this many moves.
  void expect(std::size_t parameter, std::int64_t moves);
  /// Whether such gradients are large enough for the ranks to agree on when to reduce them.
  bool needs_schedule() const { return !unscoped_buckets().empty(); }
  /// Collective. Each of their buckets is due when the last rank expects to have its gradients.
  void agree_on_schedule();
  /// Collective. A scope is about to open.
  void open_scope(std::size_t unit);
  /// Never communicates.
  void close_scope(std::size_t unit, bool backward);

  /// Starts the adds whose turn has come.
  void advance();
  /// Collective. Adds all that is left, and releases every buffer. Another pass may follow.
  void end();
  /// Collective. Ends the micro-batch, and its last pass if that is still to do.
  void finish();

  /// Whether anything has happened since finish().
  bool under_way() const { return under_way_ || passes_ended_ > 0; }
  int passes_ended() const { return passes_ended_; }
  bool awaits_gradients() const;
  /// Whether this rank has given the parameter a gradient in this step.
  bool used(std::size_t parameter) const { return entries_[parameter].used; }
  void start_step();
  /// Between steps, after the plan's buckets have changed.
  void follow_plan() { queue_.start_pass(); }

 private:
  enum class Status : std::uint8_t { awaited, given, missing };
  struct Entry {
    Status status = Status::awaited;
    bool lent = false;
    bool used = false;   // In this step.
    bool given = false;  // In this micro-batch.
    std::size_t scopes_closed = 0;
    int exceptions = 0;  // In flight when it was lent.
  };

  void check_awaited(std::size_t parameter) const;
  void check_not_idle(std::size_t parameter) const;
  void check_not_lent(std::size_t parameter) const;
  std::vector<std::size_t> unscoped_buckets() const;
  bool is_shared(std::size_t unit) const;
  void settle(std::size_t parameter, Status status);
  void stop_awaiting(std::size_t parameter);
  void settle_overdue();
  void issue();
  std::int64_t elements_held_in_any_order() const;
  void warn_of_late_gradient();

  const Parts parts_;
  BucketQueue queue_;
  std::vector<Entry> entries_;
  std::vector<std::size_t> to_add_here_;
  std::map<std::size_t, std::int64_t> expected_;  // By parameter: within how many moves.
  int passes_ended_ = 0;
  bool under_way_ = false;
  std::int64_t tolerated_elements_ = elements_held_in_any_order();
  bool warned_ = false;
};

}  // namespace zerort
