// A cluster and a device that do nothing, and whose memory has addresses that nothing may touch.
// An engine that runs on them shows what it would hold and send.
#pragma once

#include <memory>

#include "runtime/backend.hpp"
#include "runtime/planning/estimate.hpp"

namespace zerort {

/// Rank 0's view of a job. It all adds to `tally`, which must outlive it.
struct Phantoms {
  Phantoms(DeviceKind kind, const Cluster& cluster, Tally& tally);

  Backend backend;
  std::shared_ptr<Transport> everyone;
};

}  // namespace zerort
