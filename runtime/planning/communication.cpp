#include "runtime/planning/communication.hpp"

#include <algorithm>

#include "optimizer/orthogonalizer.hpp"

namespace zerort {
namespace {

/// About what NCCL's own model takes for a hop over NVLink.
constexpr double kHostLatencySeconds = 1e-6;

void add_traffic(Traffic& total, Traffic once, std::int64_t times = 1) {
  total.within_hosts += once.within_hosts * times;
  total.between_hosts += once.between_hosts * times;
}

/// The two kinds of link work at the same time, so the slower decides.
double seconds_to_send(Traffic traffic, const LinkSpeeds& speeds) {
  const auto seconds = [](std::int64_t bytes, double speed) {
    return bytes == 0 ? 0 : static_cast<double>(bytes) / speed;
  };
  return std::max(seconds(traffic.within_hosts, speeds.within_hosts),
                  seconds(traffic.between_hosts, speeds.between_hosts));
}

}  // namespace

void Tally::add(const Tally& other, std::int64_t times) {
  for (const auto count : {&Tally::gather_calls, &Tally::reduce_calls, &Tally::hops_within_hosts,
                           &Tally::hops_between_hosts}) {
    this->*count += other.*count * times;
  }
  for (const auto& [ranks, bytes] : other.gathered_bytes) gathered_bytes[ranks] += bytes * times;
}

Communication::Communication(const Job& job, int ranks_per_host, const Tally& tally)
    : counts(tally) {
  const Groups& groups = job.groups;
  const auto topology_of = [&](const RankGroup& group) -> Topology {
    return {group.size, std::min(group.size, group.job_rank(group.size - 1) / ranks_per_host + 1)};
  };
  const int ranks = groups.data.size;
  const Topology topology = topology_of(groups.data);
  const std::int64_t trainable = shared_elements(job.model, &ParameterSpec::trainable);
  if (groups.sums) {
    add_traffic(reductions, reduction_traffic(job.settings, topology_of(*groups.sums), trainable),
                divide_up(job.batch.micro_batches, ranks));
  }
  if (groups.has_partial_sums()) {
    const int holders = groups.ranks_in_a_sum();
    add_traffic(reductions,
                reduction_traffic(settings_for_partial_sums(job.settings),
                                  topology_of(groups.data.rail(holders)), trainable / holders));
  }

  const bool on_cpu = job.settings.device == DeviceKind::cpu;
  const auto to_all = on_cpu ? gather_traffic : ring_traffic;
  for (const auto& [size, bytes] : tally.gathered_bytes)
    add_traffic(gathers, to_all(DType::u8, topology_of(groups.data.run(size)), bytes));
  // On the CPU a host's ranks have one copy of the weights.
  if (on_cpu) gathers.within_hosts = 0;
  if (!job.groups.state) add_traffic(gathers, to_all(DType::f32, topology, trainable));
  if (job.settings.optimizer.type != OptimizerType::muon) return;

  const std::int64_t matrices = shared_elements(job.model, muon_takes);
  if (job.groups.state) {
    // To the rank that works on it, and back.
    add_traffic(gathers, direct_traffic(DType::f32, topology, matrices / ranks), 2);
  } else {
    add_traffic(gathers, to_all(DType::f32, topology, matrices));
  }
}

Traffic Communication::sent() const {
  Traffic total = gathers;
  add_traffic(total, reductions);
  return total;
}

double Communication::seconds(const LinkSpeeds& speeds) const {
  return seconds_to_send(gathers, speeds) + seconds_to_send(reductions, speeds) +
         static_cast<double>(counts.hops_within_hosts) * kHostLatencySeconds +
         static_cast<double>(counts.hops_between_hosts) * speeds.network_latency_seconds;
}

}  // namespace zerort
