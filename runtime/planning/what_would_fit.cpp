// The least drastic setting under which a job would fit.
#include <fmt/format.h>

#include <utility>
#include <vector>

#include "base/config/sharding.hpp"
#include "runtime/planning/fitting.hpp"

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
  if (!given.zero.uses_disk()) return ways;
  // The buffers for a small model's files are larger than they are.
  zero.offload_optimizer = zero.offload_param = device;
  ways.insert(ways.end(), {settings, compacted(settings)});
  return ways;
}

std::string changes_between(const Settings& from, const Settings& to, int ranks) {
  std::vector<std::string> changes;
  if (to.zero.stage != from.zero.stage) changes.push_back(fmt::format("stage {}", to.zero.stage));
  const auto offload = [&](std::string_view block, Medium before, Medium after) {
    constexpr std::string_view kWords[] = {"none", "cpu", "nvme"};
    if (after != before)
      changes.push_back(fmt::format("{}.device {}", block, kWords[static_cast<int>(after)]));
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
  const bool on_gpu = on_device && given.device != DeviceKind::cpu;
  const std::int64_t host_bytes = given.host_memory.value_or(room.host_bytes);
  std::int64_t least = now;
  for (Settings& settings : economies(given, cluster.ranks)) {
    Estimate planned = estimate_within(room, settings, model, cluster);
    // What leaves the GPU must fit the host.
    if (on_gpu && planned.host_bytes > host_bytes && !settings.zero.uses_disk()) {
      settings = compacted(settings);
      planned = estimate_within(room, settings, model, cluster);
    }
    if (on_gpu && planned.host_bytes > host_bytes) continue;
    least = std::min(least, planned.*need);
    if (least > (on_device ? room.device_bytes : host_bytes)) continue;
    return fmt::format("this config needs {}, and would fit in {} with {}", format_bytes(now),
                       format_bytes(least), changes_between(given, settings, cluster.ranks));
  }
  return fmt::format(
      "this config needs {}, and at least {} with any stage, state and offload that the host has "
      "room for, so it needs smaller units or more {}",
      format_bytes(now), format_bytes(least), on_gpu ? "GPUs" : "hosts");
}

}  // namespace

std::string what_would_fit_host(const Settings& settings, const ModelSpec& model, Cluster cluster,
                                Room room, std::int64_t bytes) {
  return advise(settings, model, cluster, room, &Estimate::host_bytes, bytes);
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
