#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include "memory/plan.hpp"

namespace zerort {

/// Says which bucket of a backward pass to reduce next, so that all ranks choose the same sequence
/// whatever order their hooks come in.
///
/// Below stage 3 the sequence is the plan's. At stage 3 it must also interleave alike with the
/// gathers, so buckets join it where backward scopes close. Those that have no backward scope join
/// it by a schedule, which counts the pass's moves: the openings and closings of its scopes.
class BucketQueue {
 public:
  /// The bucket joins the sequence after this many moves, and before the next.
  struct Due {
    std::int64_t moves;
    std::size_t bucket;
    auto operator<=>(const Due&) const = default;
  };

  explicit BucketQueue(const Plan& plan);

  void start_pass();
  /// The parameter's gradient has come, or is known to be missing.
  void settle(std::size_t parameter);
  /// The last of the parameter's backward scopes has closed.
  void leave(std::size_t parameter);
  /// A backward scope has closed: the complete buckets that have been left join the sequence.
  void admit_left();
  /// `dues` are in the plan's order, and the same on every rank.
  void schedule(std::vector<Due> dues);
  /// The next bucket that must be complete before the coming move, and is not.
  std::optional<std::size_t> overdue();
  void count_move() { ++moves_; }
  /// All that remain join it, in the plan's order. Every parameter must be settled.
  void admit_all();

  std::optional<std::size_t> pop();
  /// The bucket that others are waiting behind, once they hold more than so many elements.
  std::optional<std::size_t> obstacle(std::int64_t tolerated) const;

 private:
  struct Waiting {
    std::size_t unsettled;
    std::size_t in_scope;
    bool admitted;
  };

  bool continues(std::size_t bucket) const;
  void admit(std::size_t bucket);
  void admit_in_order();
  void admit_due();

  const Plan& plan_;
  std::vector<Waiting> buckets_;
  std::set<std::size_t> left_;
  std::vector<Due> schedule_;  // What is left of it, the earliest last.
  std::int64_t moves_ = 0;
  std::vector<std::size_t> sequence_;
  std::size_t popped_ = 0;
  std::size_t in_order_ = 0;        // The first bucket that the plan's order has not admitted.
  std::int64_t held_elements_ = 0;  // In buckets that are complete and not admitted.
};

}  // namespace zerort
