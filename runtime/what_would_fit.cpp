#include "runtime/what_would_fit.hpp"

#include <fmt/format.h>

#include <utility>
#include <vector>

#include "runtime/estimate.hpp"

namespace zerort {
namespace {

std::int64_t held_on_gpu(const Ledger& ledger) {
  std::int64_t bytes = 0;
  for (const MemoryUse& use : ledger.report().allocated) {
    if (!use.label.starts_with("offload")) bytes += use.current_bytes;
  }
  return bytes;
}

Cluster cluster_of(const Transport& ranks) {
  Cluster cluster{ranks.size(), 0};
  for (int rank = 0; rank < ranks.size(); ++rank) {
    if (ranks.host_of(rank) == ranks.host_of(0)) ++cluster.ranks_per_host;
  }
  return cluster;
}

/// Takes the next step that saves memory, the cheapest in time first. False if none is left.
bool economize(ZeroSettings& zero) {
  if (zero.stage < 3) {
    ++zero.stage;
    return true;
  }
  return !std::exchange(zero.offload_optimizer, true) || !std::exchange(zero.offload_param, true);
}

std::string changes_between(const ZeroSettings& from, const ZeroSettings& to) {
  std::vector<std::string> changes;
  if (to.stage != from.stage) changes.push_back(fmt::format("stage {}", to.stage));
  if (to.offload_optimizer != from.offload_optimizer) {
    changes.emplace_back("offload_optimizer.device cpu");
  }
  if (to.offload_param != from.offload_param) changes.emplace_back("offload_param.device cpu");
  return fmt::format("{}", fmt::join(changes, " and "));
}

}  // namespace

std::string what_would_fit(const Context& context, std::int64_t free_bytes) {
  const std::int64_t room = free_bytes + held_on_gpu(context.ledger);
  Settings settings = context.settings;
  const auto needed = [&] {
    return estimate(settings, context.model, cluster_of(*context.everyone)).peak_bytes;
  };
  const std::int64_t now = needed();
  if (now <= room) {
    return fmt::format(
        "the {} that this config plans for would fit, but for what open scopes and "
        "late gradients hold",
        format_bytes(now));
  }
  std::int64_t least = now;
  while (least > room && economize(settings.zero)) least = needed();
  if (least > room) {
    return fmt::format("this config needs {}, and no setting less than {}, so it needs more GPUs",
                       format_bytes(now), format_bytes(least));
  }
  return fmt::format("this config needs {}, and would fit in {} with zero_optimization's {}",
                     format_bytes(now), format_bytes(least),
                     changes_between(context.settings.zero, settings.zero));
}

}  // namespace zerort
