// What an engine says of its own memory and time.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace zerort {

struct MemoryUse {
  std::string label;
  std::int64_t current_bytes = 0;
  std::int64_t peak_bytes = 0;
};

/// One rank's memory. What the ranks of a host hold in common counts by this rank's share of it.
struct MemoryReport {
  /// What is allocated, by purpose. These add up to `total`, but for any whose label ends in "on
  /// disk", which are files.
  std::vector<MemoryUse> allocated;
  MemoryUse total;
  /// Gradients that are on loan, adopted or in flight.
  MemoryUse live_gradients;
  /// The weights that stage 3 has gathered. On one CPU host they may take no memory of their own.
  MemoryUse gathered_weights;
  /// How often the engine has asked the system for memory. A steady step never does.
  std::int64_t allocations = 0;
};

/// Seconds that the caller's threads have spent in the engine since it started.
struct TimeReport {
  double gather = 0;   ///< Opening scopes.
  double reduce = 0;   ///< Hooks, and the ends of backward passes.
  double norm = 0;     ///< Agreeing on the gradient's norm.
  double update = 0;   ///< The optimizer, and gathering the new weights.
  double waiting = 0;  ///< Blocked on a peer, on any thread. It overlaps the others.
};

}  // namespace zerort
