#include "runtime/planning/fitting.hpp"

#include <algorithm>
#include <utility>

#include "base/config/resolution.hpp"
#include "base/fail.hpp"
#include "comm/consensus.hpp"
#include "device/cpu/host_memory.hpp"

namespace zerort {
namespace {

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

Estimate estimate_within(Room room, const Settings& settings, const ModelSpec& model,
                         Cluster cluster) {
  // The engine knows nothing of the activations, and leaves them a quarter.
  const auto share_of = [&](std::int64_t bytes) {
    return room.includes_activations ? bytes / 4 * 3 : bytes;
  };
  const std::int64_t host_bytes = settings.host_memory.value_or(share_of(room.host_bytes));
  const Medium optimizer = settings.zero.offload_optimizer;
  const bool on_cpu = settings.device == DeviceKind::cpu;
  Estimate planned = estimate(settings, model, cluster);
  const bool gpu_holds_them = !on_cpu && planned.peak_bytes <= room.device_bytes;
  if (optimizer == Medium::device || (!on_cpu && planned.peak_bytes <= share_of(room.device_bytes)))
    return planned;

  Estimate moved = on_cpu ? planned : estimate(settings, model, cluster, Medium::host);
  if (moved.host_bytes > host_bytes && optimizer == Medium::disk) {
    Estimate on_disk = estimate(settings, model, cluster, Medium::disk);
    // The buffers for a small model's sums are larger than they are.
    if (on_disk.host_bytes < moved.host_bytes) moved = std::move(on_disk);
  }
  return gpu_holds_them && moved.host_bytes > host_bytes ? planned : moved;
}

Estimate fit_to_memory(Job& job, Transport& everyone, const Log& log, bool callers_memory,
                       std::int64_t gpu_bytes, std::optional<HeldMemory> in_training) {
  const HeldMemory held = in_training.value_or(HeldMemory{});
  const Settings& settings = job.settings;
  const Cluster cluster = cluster_of(everyone);
  const Consensus consensus(everyone);
  // Read before the ranks meet, since none takes its memory until after.
  AvailableMemory room =
      settings.host_memory ? AvailableMemory{*settings.host_memory, 0} : available_memory();
  if (!settings.host_memory) room.bytes += cluster.ranks_per_host * held.bytes;
  const Room limits{gpu_bytes, room.bytes, !in_training};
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
            ? what_would_fit_host(settings, job.model, cluster, limits, planned)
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

MemoryReport plan_memory(const Config& config, const Model& model, int ranks, int ranks_per_host) {
  if (ranks < 1 || ranks_per_host < 1) {
    fail("plan_memory() was given {} ranks, {} a host; each must be 1 or more", ranks,
         ranks_per_host);
  }
  const Settings settings = resolve(config).settings;
  return estimate_within({}, settings, ModelSpec::snapshot(model, settings.dtype),
                         {ranks, ranks_per_host})
      .report;
}

}  // namespace zerort
