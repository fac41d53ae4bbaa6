#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "base/settings.hpp"
#include "zerort/engine.hpp"

namespace zerort {

/// Counts micro-batches into steps. In each round, rank r takes the r-th of those that are left.
class BatchClock {
 public:
  BatchClock(const BatchSizes& sizes, int rank, int ranks)
      : sizes_(sizes), rank_(rank), ranks_(ranks) {}

  const BatchSizes& sizes() const { return sizes_; }
  /// The micro-batches that the present step has finished, over all ranks.
  std::int64_t finished() const { return finished_; }
  /// This rank's tokens in them.
  std::int64_t tokens() const { return tokens_; }
  bool first_round() const { return finished_ == 0; }
  bool last_round() const { return left() <= ranks_; }

  std::optional<std::int64_t> micro_batch() const {
    // Between the halves of a step, the next micro-batch is the next step's first.
    const std::int64_t available = left() > 0 ? left() : sizes_.micro_batches;
    if (rank_ >= available) return std::nullopt;
    return progress.micro_batches + rank_;
  }

  void end_round(std::int64_t tokens) {
    const std::int64_t taken = std::min<std::int64_t>(left(), ranks_);
    finished_ += taken;
    progress.micro_batches += taken;
    tokens_ += tokens;
  }

  void end_step(bool skipped) {
    finished_ = 0;
    tokens_ = 0;
    ++progress.steps;
    if (skipped) ++progress.skipped_steps;
  }

  Progress progress;

 private:
  std::int64_t left() const { return sizes_.micro_batches - finished_; }

  BatchSizes sizes_;
  int rank_;
  int ranks_;
  std::int64_t finished_ = 0;
  std::int64_t tokens_ = 0;
};

}  // namespace zerort
