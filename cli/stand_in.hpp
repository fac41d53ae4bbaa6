#pragma once

#include <cstdint>

#include "zerort/model.hpp"

namespace zerort::cli {

/// A transformer of GPT-2's design, in the usual proportions for its number of parameters.
struct StandIn {
  static constexpr std::int64_t kFewestParameters = 1'000'000;
  static constexpr std::int64_t kMostParameters = 10'000'000'000'000;

  /// The feed-forward width takes up the slack, so the count is met to about 0.01%.
  explicit StandIn(std::int64_t parameters);

  /// One tensor rank's part of it.
  Model declare(int tensor_ranks) const;

  std::int64_t vocabulary;
  std::int64_t width = 0;
  std::int64_t layers = 0;
  std::int64_t feed_forward = 0;

 private:
  std::int64_t count() const;
};

}  // namespace zerort::cli
