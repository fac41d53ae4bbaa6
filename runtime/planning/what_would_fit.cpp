// Whether a job fits its memory, and if not, the least drastic setting under which it would.
#include <fmt/format.h>

#include <utility>
#include <vector>

#include "base/config/sharding.hpp"
#include "base/fail.hpp"
#include "comm/consensus.hpp"
#include "device/cpu/host_memory.hpp"
#include "runtime/planning/estimate.hpp"

namespace zerort {
namespace {

Settings compacted(Settings settings) {
  settings.state = StateKind::compact;
  return settings;
}

/// Ways to save memory, the cheapest in time first. Offload comes without compact state, which
/// would change the result and save the GPU nothing more.
std::vector<Settings> economies(const Settings& given, int ranks) {
  Settings settings = without_groups(given);
  std::vector<Settings> ways;
  if (resolve_sharding(given, ranks).has_groups()) ways.push_back(settings);
  ZeroSettings& zero = settings.zero;
  const int given_stage = zero.stage;
  for (const bool compact : {false, true}) {
    for (int stage = given_stage + (compact ? 0 : 1); stage <= 3; ++stage) {
      zero.stage = stage;
      ways.push_back(compact ? compacted(settings) : settings);
    }
  }
  if (settings.device == DeviceKind::cpu) return ways;
  if (!std::exchange(zero.offload_optimizer, true)) ways.push_back(settings);
  if (!std::exchange(zero.offload_param, true)) ways.push_back(settings);
  return ways;
}

std::string changes_between(const Settings& from, const Settings& to, int ranks) {
  std::vector<std::string> changes;
  if (to.zero.stage != from.zero.stage) changes.push_back(fmt::format("stage {}", to.zero.stage));
  if (to.zero.offload_optimizer != from.zero.offload_optimizer) {
    changes.emplace_back("offload_optimizer.device cpu");
  }
  if (to.zero.offload_param != from.zero.offload_param)
    changes.emplace_back("offload_param.device cpu");
  if (!changes.empty()) changes.front().insert(0, "zero_optimization's ");
  if (resolve_sharding(from, ranks).has_groups())
    changes.emplace_back("no zerort.sharding or zero_hpz_partition_size");
  if (to.state != from.state) changes.emplace_back("zerort.state compact");
  return fmt::format("{}", fmt::join(changes, " and "));
}

AvailableMemory host_room(const Settings& settings) {
  return settings.host_memory ? AvailableMemory{*settings.host_memory, 0} : available_memory();
}

/// `need` is the figure of an Estimate that is over `room`. It is `now` under `given`.
std::string advise(const Settings& given, const ModelSpec& model, Cluster cluster,
                   std::int64_t Estimate::* need, std::int64_t now, std::int64_t room) {
  const bool on_gpu = need == &Estimate::peak_bytes;
  std::int64_t least = now;
  for (Settings& settings : economies(given, cluster.ranks)) {
    Estimate planned = estimate(settings, model, cluster);
    // What leaves the GPU must fit the host.
    const auto fills_host = [&] { return on_gpu && planned.host_bytes > host_room(given).bytes; };
    if (fills_host()) {
      settings = compacted(settings);
      planned = estimate(settings, model, cluster);
    }
    if (fills_host()) {
      return fmt::format(
          "this config needs {}, and offloading would need {} of the host's memory, so it "
          "needs more GPUs",
          format_bytes(now), format_bytes(planned.host_bytes));
    }
    least = std::min(least, planned.*need);
    if (least > room) continue;
    return fmt::format("this config needs {}, and would fit in {} with {}", format_bytes(now),
                       format_bytes(least), changes_between(given, settings, cluster.ranks));
  }
  return fmt::format(
      "this config needs {}, and at least {} at any stage with compact state, so it needs more {}",
      format_bytes(now), format_bytes(least), on_gpu ? "GPUs" : "hosts");
}

}  // namespace

std::int64_t check_host_memory(const Job& job, Transport& everyone, const Log& log,
                               bool callers_memory, HeldMemory held) {
  const Settings& settings = job.settings;
  const Cluster cluster = cluster_of(everyone);
  const Consensus consensus(everyone);
  Estimate mine;
  try {
    mine = estimate(settings, job.model, cluster);
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): too many pieces, or refused later.
  }
  // Read before the ranks meet, since none takes its memory until after.
  AvailableMemory room = host_room(settings);
  if (!settings.host_memory) room.bytes += cluster.ranks_per_host * held.bytes;
  const auto over_host = [&](std::int64_t own) {
    const std::vector<std::int64_t> all = consensus.gather("the plans for memory", own);
    std::int64_t sum = 0;
    for (int rank = 0; rank < everyone.size(); ++rank) {
      if (everyone.host_of(rank) == everyone.host_of(everyone.rank())) sum += all[rank];
    }
    return sum;
  };
  // Each has planned for a host of ranks like itself, but their rank-local parameters may differ.
  const std::int64_t planned = over_host(mine.host_bytes) / cluster.ranks_per_host;
  const std::int64_t need = planned + over_host(held.moving_bytes);

  const auto shortage = [&] {
    return fmt::format(
        "the host's {} rank(s) do not fit in the {} {}: {}", cluster.ranks_per_host,
        format_bytes(room.bytes),
        settings.host_memory ? "of zerort.host_memory" : "that it has available",
        planned > room.bytes
            ? advise(settings, job.model, cluster, &Estimate::host_bytes, planned, room.bytes)
            : fmt::format("moving the state takes {} for a moment; load a checkpoint "
                          "into an engine that starts with this frozen set",
                          format_bytes(need)));
  };
  const auto first_to_see = [&](bool short_of_memory) {
    const auto ranks = consensus.gather("the plans for memory", short_of_memory ? 1 : 0);
    return std::ranges::find(ranks, 1) - ranks.begin() == everyone.rank();
  };
  // What the caller's allocator gives may be taken already, or be a mapped file.
  const bool may_fit =
      callers_memory && settings.device == DeviceKind::cpu && !settings.host_memory;
  const bool refuses = first_to_see(need > room.bytes + room.swap_bytes && !may_fit);
  consensus.together("the plans for memory", [&] {
    if (refuses) throw MemoryError(shortage());
  });
  if (first_to_see(need > room.bytes)) log.warn(shortage() + ". It will swap, and be slow");
  return mine.report.total.peak_bytes;
}

std::string what_would_fit(const Settings& settings, const ModelSpec& model, Cluster cluster,
                           std::int64_t gpu_bytes) {
  const std::int64_t now = estimate(settings, model, cluster).peak_bytes;
  if (now > gpu_bytes)
    return advise(settings, model, cluster, &Estimate::peak_bytes, now, gpu_bytes);
  return fmt::format(
      "the {} that this config plans for would fit, but for what open scopes and late gradients "
      "hold",
      format_bytes(now));
}

}  // namespace zerort
