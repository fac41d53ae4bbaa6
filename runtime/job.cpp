#include "runtime/job.hpp"

#include <algorithm>
#include <set>
#include <utility>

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

/// Empty if runs of so many of the job's ranks can shard something.
std::string fault_of_length(std::string_view key, int length, const Groups& groups) {
  if (groups.everyone.size % length != 0) {
    return fmt::format("{} is {}; it must divide the number of ranks, {}", key, length,
                       groups.everyone.size);
  }
  if (length % groups.tensor.size == 0) return "";
  return fmt::format(
      "{} makes groups of {} rank(s); they must be a multiple of tensor_parallel.autotp_size, {}",
      key, length, groups.tensor.size);
}

RankGroup run_of(std::string_view key, int length, const Groups& groups,
                 const Transport& everyone) {
  if (length == kAllRanks) return groups.data;
  if (length == kRanksOfHost) length = ranks_of_each_host(key, everyone);
  if (const std::string fault = fault_of_length(key, length, groups); !fault.empty())
    throw InputError(fault);
  return groups.data.run(length / groups.tensor.size);
}

/// As in DeepSpeed, it is capped at the job's size. One that does not fit only gets a warning,
/// since it cannot change the result and such configs have always run here.
int hpz_length(Settings& settings, const Groups& groups) {
  if (settings.zero.hpz_partition_size <= 1) return kAllRanks;
  const auto length = static_cast<int>(
      std::min<std::int64_t>(settings.zero.hpz_partition_size, groups.everyone.size));
  const std::string fault =
      fault_of_length("zero_optimization.zero_hpz_partition_size", length, groups);
  if (fault.empty()) return length;
  settings.warnings.push_back(fault + ". All the ranks shard the weights instead");
  return kAllRanks;
}

Groups choose_groups(Settings& settings, const Transport& everyone) {
  const ZeroSettings& zero = settings.zero;
  Groups groups(zero.stage, everyone.rank(), everyone.size(), settings.tensor_parallel_size);
  if (groups.sums)
    groups.sums = run_of("zerort.sharding.gradients", zero.sums_ranks, groups, everyone);
  if (!groups.weights) return groups;
  const int length =
      zero.weights_ranks == kAllRanks ? hpz_length(settings, groups) : zero.weights_ranks;
  groups.weights = run_of("zerort.sharding.weights", length, groups, everyone);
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
