// What a job would hold and send, and whether that fits. The engine itself works it out, in a dry
// run that allocates nothing of the model's size.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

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

}  // namespace zerort
