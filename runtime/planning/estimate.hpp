// What a job would hold and send, and whether that fits. The engine itself works it out, in a dry
// run that allocates nothing of the model's size.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/log.hpp"
#include "comm/cuda/fabric.hpp"
#include "device/disk.hpp"
#include "runtime/job.hpp"
#include "runtime/planning/communication.hpp"
#include "zerort/report.hpp"

namespace zerort {

struct Cluster {
  int ranks = 1;
  int ranks_per_host = 1;
  // Of GPUs, as in their Fabric.
  bool peer_memory = true;
  std::int64_t inbox_bytes = kInboxBytes;
};

/// As the calling rank sees it.
Cluster cluster_of(const Transport& everyone);

/// What a job may take. `zerort.host_memory`, where it is given, stands for the second.
struct Room {
  std::int64_t device_bytes = INT64_MAX;  ///< For a rank.
  std::int64_t host_bytes = INT64_MAX;    ///< For the ranks of a host.
};

struct MemoryEstimate {
  std::string label;
  std::int64_t bytes = 0;
  /// In the host's memory, and not the GPU's.
  bool offloaded = false;
};

/// Of one rank, in a loop that goes forward through the units and back, and hands in each gradient
/// before it borrows the next.
struct Estimate {
  /// In training, with the same labels whatever the settings.
  std::vector<MemoryEstimate> memory;
  /// Its files, likewise.
  std::vector<MemoryEstimate> disk;
  Medium sums = Medium::device;
  /// The host's buffer for a tensor's initial values. It goes before the optimizer's state comes.
  std::int64_t start_up_buffer = 0;
  /// Over the engine's life, in the memory of the device that trains.
  std::int64_t peak_bytes = 0;
  /// The peaks of the engine's report, which counts the host's memory too.
  MemoryReport report;
  /// What all the ranks of its host take of the host's memory at most.
  std::int64_t host_bytes = 0;
  /// In a step.
  Communication communication;
  Disk::Traffic disk_traffic;
};

/// For rank 0, which has as much as any other of what the ranks share, to within a block. Throws
/// InputError if the settings cannot hold on the cluster.
Estimate estimate(Settings settings, const ModelSpec& model, Cluster cluster,
                  Medium sums = Medium::device);
/// The same, with the gradient sums as near the device as `room` and the offload allow.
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
                       std::int64_t gpu_bytes, HeldMemory held = {});

/// For a device that has too little memory.
std::string what_would_fit(const Settings& settings, const ModelSpec& model, Cluster cluster,
                           Room room);

}  // namespace zerort
