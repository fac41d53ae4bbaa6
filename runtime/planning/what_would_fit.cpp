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
/// would change the result.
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
  using enum Medium;
  const bool on_cpu = settings.device == DeviceKind::cpu;
  for (const auto& [optimizer, weights] :
       {std::pair(host, device), {host, host}, {disk, device}, {disk, host}, {disk, disk}}) {
    if (on_cpu && (optimizer == host || weights == host)) continue;
    zero.offload_optimizer = std::max(optimizer, given.zero.offload_optimizer);
    zero.offload_param = std::max(weights, given.zero.offload_param);
    ways.push_back(settings);
  }
  return ways;
}

std::string changes_between(const Settings& from, const Settings& to, int ranks) {
  std::vector<std::string> changes;
  if (to.zero.stage != from.zero.stage) changes.push_back(fmt::format("stage {}", to.zero.stage));
  const auto offload = [&](std::string_view block, Medium before, Medium after) {
    if (after == before) return;
    changes.push_back(fmt::format("{}.device {}", block, after == Medium::host ? "cpu" : "nvme"));
  };
  offload("offload_optimizer", from.zero.offload_optimizer, to.zero.offload_optimizer);
  offload("offload_param", from.zero.offload_param, to.zero.offload_param);
  if (!changes.empty()) changes.front().insert(0, "zero_optimization's ");
  if (resolve_sharding(from, ranks).has_groups())
    changes.emplace_back("no zerort.sharding or zero_hpz_partition_size");
  if (to.state != from.state) changes.emplace_back("zerort.state compact");
  return fmt::format("{}", fmt::join(changes, " and "));
}

/// `need` is the figure of an Estimate that is too large. It is `now` under `given`.
std::string advise(const Settings& given, const ModelSpec& model, Cluster cluster, Room room,
                   std::int64_t Estimate::* need, std::int64_t now) {
  const bool on_device = need == &Estimate::peak_bytes;
  const std::int64_t host_bytes = given.host_memory.value_or(room.host_bytes);
  std::int64_t least = now;
  for (Settings& settings : economies(given, cluster.ranks)) {
    Estimate planned = estimate_within(room, settings, model, cluster);
    // What leaves the GPU must fit the host.
    if (on_device && planned.host_bytes > host_bytes && !settings.zero.uses_disk()) {
      settings = compacted(settings);
      planned = estimate_within(room, settings, model, cluster);
    }
    if (on_device && planned.host_bytes > host_bytes) continue;
    least = std::min(least, planned.*need);
    if (least > (on_device ? room.device_bytes : host_bytes)) continue;
    return fmt::format("this config needs {}, and would fit in {} with {}", format_bytes(now),
                       format_bytes(least), changes_between(given, settings, cluster.ranks));
  }
  return fmt::format(
      "this config needs {}, and at least {} with any stage, state and offload that the host has "
      "room for, so it needs smaller units or more {}",
      format_bytes(now), format_bytes(least),
      on_device && given.device != DeviceKind::cpu ? "GPUs" : "hosts");
}

/// Collective. A reduction goes in rounds if the sums are on disk, so all ranks keep them alike.
Estimate agree_on_plan(const Job& job, Transport& everyone, Room room) {
  const Cluster cluster = cluster_of(everyone);
  Estimate mine;
  try {
    mine = estimate_within(room, job.settings, job.model, cluster);
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): too many pieces, or refused later.
  }
  const Medium sums = std::ranges::max(
      Consensus(everyone).gather("the plans for memory", std::max(mine.sums, job.sums)));
  if (sums != mine.sums && !mine.memory.empty())
    return estimate(job.settings, job.model, cluster, sums);
  mine.sums = sums;
  return mine;
}

}  // namespace

Estimate fit_to_memory(Job& job, Transport& everyone, const Log& log, bool callers_memory,
                       std::int64_t gpu_bytes, HeldMemory held) {
  const Settings& settings = job.settings;
  const Cluster cluster = cluster_of(everyone);
  const Consensus consensus(everyone);
  // Read before the ranks meet, since none takes its memory until after.
  AvailableMemory room =
      settings.host_memory ? AvailableMemory{*settings.host_memory, 0} : available_memory();
  if (!settings.host_memory) room.bytes += cluster.ranks_per_host * held.bytes;
  const Room limits{settings.device == DeviceKind::cpu ? INT64_MAX : gpu_bytes, room.bytes};
  Estimate mine = agree_on_plan(job, everyone, limits);
  job.sums = mine.sums;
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
            ? advise(settings, job.model, cluster, limits, &Estimate::host_bytes, planned)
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
  return mine;
}

std::string what_would_fit(const Settings& settings, const ModelSpec& model, Cluster cluster,
                           Room room) {
  const std::int64_t now = estimate_within(room, settings, model, cluster).peak_bytes;
  if (now > room.device_bytes)
    return advise(settings, model, cluster, room, &Estimate::peak_bytes, now);
  return fmt::format(
      "the {} that this config plans for would fit, but for what open scopes and late gradients "
      "hold",
      format_bytes(now));
}

}  // namespace zerort
