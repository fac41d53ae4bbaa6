// A model of what a rank sends in a step, and of how long that takes.
#pragma once

#include <cstdint>
#include <functional>
#include <map>

#include "comm/reduction/reduction_method.hpp"
#include "runtime/job.hpp"

namespace zerort {

template <class Wanted>
std::int64_t shared_elements(const ModelSpec& model, const Wanted& wanted) {
  std::int64_t elements = 0;
  for (const ParameterSpec& spec : model.parameters) {
    if (!spec.local() && std::invoke(wanted, spec)) elements += spec.elements();
  }
  return elements;
}

/// What a dry run counts.
struct Tally {
  /// Of NCCL, with each call within a group.
  std::int64_t gather_calls = 0;  ///< ncclAllGather and ncclBroadcast.
  std::int64_t reduce_calls = 0;  ///< ncclReduceScatter, ncclSend and ncclRecv.
  /// Messages that must follow one another, each of which pays a link's latency.
  std::int64_t hops_within_hosts = 0;
  std::int64_t hops_between_hosts = 0;
  std::map<int, std::int64_t> gathered_bytes;  ///< By the size of the group.

  void add(const Tally& other, std::int64_t times = 1);
};

/// What one rank can send at once, in bytes a second.
struct LinkSpeeds {
  double within_hosts = 0;
  double between_hosts = 0;
  double network_latency_seconds = 0;
};

struct Communication {
  Communication() = default;
  /// `tally` is of a whole step. Its gathered bytes are those of weights.
  Communication(const Job& job, int ranks_per_host, const Tally& tally);

  Traffic sent() const;
  /// If no computation hid any of it. Only a speed that is not used may be zero.
  double seconds(const LinkSpeeds& speeds) const;

  Tally counts;
  Traffic gathers;
  Traffic reductions;
};

}  // namespace zerort
