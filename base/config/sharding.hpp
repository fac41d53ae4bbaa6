// What the keys for sharding in groups come to on a number of ranks.
#pragma once

#include <string>
#include <string_view>

#include "base/settings.hpp"

namespace zerort {

inline constexpr std::string_view kWeightsKey = "zerort.sharding.weights";
inline constexpr std::string_view kSumsKey = "zerort.sharding.gradients";

/// Each is kAllRanks, kRanksOfHost or a number of the job's ranks that is less than all.
struct Sharding {
  int weights_ranks = kAllRanks;
  int sums_ranks = kAllRanks;
  std::string warning;

  bool has_groups() const { return weights_ranks != kAllRanks || sums_ranks != kAllRanks; }
};

/// Throws InputError for a size that cannot hold on `world_size` ranks.
Sharding resolve_sharding(const Settings& settings, int world_size);
/// The same for the number of ranks that `key` has come to.
int checked_group_size(std::string_view key, int ranks, const Settings& settings, int world_size);

Settings without_groups(Settings settings);

}  // namespace zerort
