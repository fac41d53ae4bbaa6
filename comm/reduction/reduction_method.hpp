// What a config's reduction keys come to on a given set of hosts, and the bytes that it sends.
// Nothing here communicates.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/settings.hpp"
#include "comm/pieces.hpp"

namespace zerort {

/// A data-parallel group.
struct Topology {
  int ranks = 1;
  int hosts = 1;
};

struct ReductionMethod {
  ReductionMethod(const Settings& settings, Topology topology);

  /// What has multiplied a term by the time that it is in its owner's sum.
  double factor() const { return static_cast<double>(prescale) * collective_factor; }

  /// Never automatic. Nor hierarchical, where one of the two levels would have nothing to add.
  ReductionAlgorithm algorithm;
  /// Of the terms: the model's type at stages 2 and 3, and below them a rank's FP32 sums.
  DType terms;
  /// What they are cast to in order to travel; under hierarchical, between hosts only. Unset, they
  /// travel as they are.
  std::optional<DType> wire;
  /// Applied in FP32, in the cast.
  float prescale = 1;
  NativeReduce::Op op = NativeReduce::Op::sum;
  float collective_factor = 1;
  /// For the start-up log.
  std::string description;
};

/// For the reduction of partial sums, which is stage 1's even where groups have made them.
Settings settings_for_partial_sums(Settings settings);

/// The payload that one rank sends, on average, where all hosts have as many ranks.
struct Traffic {
  std::int64_t within_hosts = 0;
  std::int64_t between_hosts = 0;
};

/// Of reducing `elements` once. NCCL is taken to use a ring, and the CPU's network to be libfabric.
Traffic reduction_traffic(const Settings& settings, Topology topology, std::int64_t elements);
/// Of sending each other rank its equal part of `elements`.
Traffic direct_traffic(DType type, Topology topology, std::int64_t elements);
/// Of a library's reduce-scatter or all-gather of `elements`.
Traffic ring_traffic(DType type, Topology topology, std::int64_t elements);
/// Of a transport's giving every rank a copy of `elements`. Each host is sent them once.
Traffic gather_traffic(DType type, Topology topology, std::int64_t elements);

}  // namespace zerort
