// Whether a job fits its memory, where its gradient sums must go for that, and what else would
// help.
#pragma once

#include <optional>

#include "base/log.hpp"
#include "runtime/planning/estimate.hpp"

namespace zerort {

/// What a job may take. `zerort.host_memory`, where it is given, stands for the host's.
struct Room {
  std::int64_t device_bytes = INT64_MAX;  ///< For a rank.
  std::int64_t host_bytes = INT64_MAX;    ///< For the ranks of a host.
  /// Until training has begun, the activations must come out of these too.
  bool includes_activations = true;
};

/// With the gradient sums as near the device as `room` and the offload allow.
Estimate estimate_within(Room room, const Settings& settings, const ModelSpec& model,
                         Cluster cluster);

/// What a rank has of its host's memory when its plan changes.
struct HeldMemory {
  std::int64_t bytes = 0;
  std::int64_t moving_bytes = 0;  ///< Those that stay until the new plan's have been filled.
};

/// Collective. Chooses where the job's sums are kept, and returns this rank's plan. Throws
/// MemoryError on every rank if the plans of one host's ranks come to more than
/// `zerort.host_memory`, or than the host has. `gpu_bytes` is what the engine holds there, and what
/// is free.
Estimate fit_to_memory(Job& job, Transport& everyone, const Log& log, bool callers_memory,
                       std::int64_t gpu_bytes, std::optional<HeldMemory> in_training = {});

/// The least drastic setting under which a job would fit a device that has too little memory.
std::string what_would_fit(const Settings& settings, const ModelSpec& model, Cluster cluster,
                           Room room);
/// The same for a host, whose ranks now need `bytes`.
std::string what_would_fit_host(const Settings& settings, const ModelSpec& model, Cluster cluster,
                                Room room, std::int64_t bytes);

}  // namespace zerort
