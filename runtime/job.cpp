#include "runtime/job.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "base/config/sharding.hpp"
#include "base/fail.hpp"

namespace zerort {
namespace {

bool lies_on_one_host(const RankGroup& group, const Transport& everyone) {
  return std::ranges::all_of(group.job_ranks(), [&](int rank) {
    return everyone.host_of(rank) == everyone.host_of(group.first);
  });
}

int ranks_of_each_host(std::string_view key, const Transport& everyone) {
  std::set<int> hosts;
  for (int rank = 0; rank < everyone.size(); ++rank) hosts.insert(everyone.host_of(rank));
  const int length = everyone.size() / static_cast<int>(hosts.size());
  bool in_runs = everyone.size() % hosts.size() == 0;
  for (int rank = 0; rank < everyone.size() && in_runs; ++rank) {
    in_runs = everyone.host_of(rank) == everyone.host_of(rank - rank % length);
  }
  if (in_runs) return length;
  fail(
      "{} is \"host\", but the {} ranks do not lie on their {} hosts in equal runs of consecutive "
      "ranks; start them so, or give a number of ranks",
      key, everyone.size(), hosts.size());
}

Groups choose_groups(Settings& settings, const Transport& everyone) {
  Groups groups(settings.zero.stage, everyone.rank(), everyone.size(),
                settings.tensor_parallel_size);
  const auto run_of = [&](std::string_view key, int ranks) {
    if (ranks == kRanksOfHost)
      ranks = checked_group_size(key, ranks_of_each_host(key, everyone), settings, everyone.size());
    return ranks == kAllRanks ? groups.data : groups.data.run(ranks / groups.tensor.size);
  };
  const Sharding sharding = resolve_sharding(settings, everyone.size());
  if (!sharding.warning.empty()) settings.warnings.push_back(sharding.warning);
  if (groups.sums) groups.sums = run_of(kSumsKey, sharding.sums_ranks);
  if (groups.weights) groups.weights = run_of(kWeightsKey, sharding.weights_ranks);
  if (groups.copies_weights() && settings.device == DeviceKind::cpu && !everyone.spans_hosts()) {
    settings.notes.emplace_back(
        "zerort.sharding.weights: no effect on one host's CPU, whose ranks share their weights");
    groups.weights = groups.data;
  }
  return groups;
}

}  // namespace

Job::Job(Settings agreed_settings, ModelSpec agreed_model, const Transport& everyone)
    : settings(std::move(agreed_settings)),
      model(std::move(agreed_model)),
      batch(resolve_batch(settings, everyone.size())),
      groups(choose_groups(settings, everyone)),
      plan(model, settings.zero, settings.device, groups),
      on_one_cpu_host(settings.device == DeviceKind::cpu &&
                      lies_on_one_host(groups.data, everyone)),
      overlap(settings.zero.overlap_comm.value_or(!on_one_cpu_host)) {}

}  // namespace zerort
