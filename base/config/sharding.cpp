#include "base/config/sharding.hpp"

#include <algorithm>

#include "base/fail.hpp"

namespace zerort {

int checked_group_size(std::string_view key, int ranks, const Settings& settings, int world_size) {
  if (ranks == kAllRanks || ranks == kRanksOfHost) return ranks;
  if (world_size % ranks != 0)
    fail("{} is {}; it must divide the number of ranks, {}", key, ranks, world_size);
  if (ranks % settings.tensor_parallel_size != 0) {
    fail(
        "{} makes groups of {} rank(s); they must be a multiple of tensor_parallel.autotp_size, {}",
        key, ranks, settings.tensor_parallel_size);
  }
  return ranks == world_size ? kAllRanks : ranks;
}

Sharding resolve_sharding(const Settings& settings, int world_size) {
  const ZeroSettings& zero = settings.zero;
  const auto checked = [&](std::string_view key, int ranks) {
    return checked_group_size(key, ranks, settings, world_size);
  };
  Sharding sharding;
  if (zero.stage >= 2) sharding.sums_ranks = checked(kSumsKey, zero.sums_ranks);
  if (zero.stage < 3) return sharding;
  sharding.weights_ranks = checked(kWeightsKey, zero.weights_ranks);
  if (zero.weights_ranks != kAllRanks || zero.hpz_partition_size <= 1) return sharding;
  try {
    sharding.weights_ranks =
        checked("zero_optimization.zero_hpz_partition_size",
                static_cast<int>(std::min<std::int64_t>(zero.hpz_partition_size, world_size)));
  } catch (const InputError& error) {
    // It cannot change the result, and released versions run such configs.
    sharding.warning = fmt::format("{}. All the ranks shard the weights instead", error.what());
  }
  return sharding;
}

Settings without_groups(Settings settings) {
  settings.zero.weights_ranks = settings.zero.sums_ranks = kAllRanks;
  settings.zero.hpz_partition_size = 1;
  return settings;
}

}  // namespace zerort
