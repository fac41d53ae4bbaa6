#include "comm/reduction/reduction_method.hpp"

#include <fmt/core.h>

#include <cmath>

namespace zerort {
namespace {

ReductionAlgorithm algorithm_for(const ReductionSettings& settings, Topology topology) {
  if (settings.algorithm == ReductionAlgorithm::native ||
      settings.algorithm == ReductionAlgorithm::ordered) {
    return settings.algorithm;
  }
  const bool two_levels = topology.hosts > 1 && topology.ranks > topology.hosts;
  return two_levels ? ReductionAlgorithm::hierarchical : ReductionAlgorithm::ordered;
}

/// Sets the method's factors, and returns its words for them.
std::string choose_average(const ReductionSettings& settings, int ranks, ReductionMethod& method) {
  const auto share = static_cast<float>(1.0 / ranks);
  if (settings.sum_over_ranks) return "summed over ranks";
  if (settings.average == Averaging::tokens) return "averaged over tokens";
  if (settings.average == Averaging::before) {
    const bool split = !settings.prescale_gradients && settings.predivide_factor != 1;
    const double divisor = split ? settings.predivide_factor : ranks;
    method.prescale = static_cast<float>(1 / divisor);
    return fmt::format("divided by {:g} before the sum", divisor);
  }
  if (settings.average == Averaging::after || method.algorithm != ReductionAlgorithm::native) {
    return "averaged after the sum";
  }
  method.collective_factor = share;
  if (settings.average == Averaging::automatic && method.wire == DType::f32) {
    method.op = NativeReduce::Op::premultiplied_sum;
    return "averaged by a pre-multiplied sum";
  }
  method.op = NativeReduce::Op::average;
  return "averaged in the collective";
}

/// `copies` of a rank's share of the elements.
std::int64_t bytes_in_shares(double copies, DType type, Topology topology, std::int64_t elements) {
  return std::llround(copies * static_cast<double>(bytes_of(type, elements)) / topology.ranks);
}

}  // namespace

ReductionMethod::ReductionMethod(const Settings& settings, Topology topology)
    : algorithm(algorithm_for(settings.reduction, topology)),
      terms(settings.zero.stage >= 2 ? settings.dtype : DType::f32) {
  const ReductionSettings& keys = settings.reduction;
  if (algorithm == ReductionAlgorithm::native) {
    wire = keys.communication_type.value_or(terms);
  } else if (settings.zero.stage < 2 && keys.communication_type != DType::f32) {
    wire = keys.communication_type;
  }

  if (algorithm == ReductionAlgorithm::native) {
    description = fmt::format("native reduction in {}", name_of(*wire));
  } else if (algorithm == ReductionAlgorithm::hierarchical) {
    description = fmt::format("hierarchical reduction, in {} between {} hosts",
                              name_of(wire.value_or(DType::f32)), topology.hosts);
  } else {
    description = fmt::format("ordered reduction of {}", name_of(wire.value_or(terms)));
    if (keys.algorithm == ReductionAlgorithm::hierarchical) {
      description += fmt::format(" (which hierarchical comes to with one {})",
                                 topology.hosts == 1 ? "host" : "rank on each host");
    }
  }
  description += ", " + choose_average(keys, topology.ranks, *this);
}

Settings settings_for_partial_sums(Settings settings) {
  if (settings.zero.stage < 2) return settings;
  settings.zero.stage = 1;
  // These two have been applied to the terms, and a sum is never rounded back.
  settings.reduction.predivide_factor = 1;
  settings.reduction.communication_type.reset();
  return settings;
}

Traffic reduction_traffic(const Settings& settings, Topology topology, std::int64_t elements) {
  const ReductionMethod method(settings, topology);
  const auto shares = [&](double copies, DType type) {
    return bytes_in_shares(copies, type, topology, elements);
  };
  const DType wire = method.wire.value_or(method.terms);
  if (method.algorithm == ReductionAlgorithm::hierarchical) {
    return {shares(topology.ranks - topology.hosts, method.terms),
            shares(topology.hosts - 1, method.wire.value_or(DType::f32))};
  }
  const bool by_nccl =
      method.algorithm == ReductionAlgorithm::native && settings.device != DeviceKind::cpu;
  return (by_nccl ? ring_traffic : direct_traffic)(wire, topology, elements);
}

// A ring leaves each host at one of its ranks.
Traffic ring_traffic(DType type, Topology topology, std::int64_t elements) {
  const double hops = topology.ranks - 1;
  const double leaving = topology.hosts == 1 ? 0 : hops * topology.hosts / topology.ranks;
  return {bytes_in_shares(hops - leaving, type, topology, elements),
          bytes_in_shares(leaving, type, topology, elements)};
}

Traffic direct_traffic(DType type, Topology topology, std::int64_t elements) {
  const double neighbours = static_cast<double>(topology.ranks) / topology.hosts;
  return {bytes_in_shares(neighbours - 1, type, topology, elements),
          bytes_in_shares(topology.ranks - neighbours, type, topology, elements)};
}

Traffic gather_traffic(DType type, Topology topology, std::int64_t elements) {
  return {bytes_in_shares(topology.ranks - topology.hosts, type, topology, elements),
          bytes_in_shares(topology.hosts - 1, type, topology, elements)};
}

}  // namespace zerort
