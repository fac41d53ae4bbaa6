#pragma once

#include "comm/cuda/fabric.hpp"
#include "tests/support/simulated_gpu.hpp"

namespace zerort::test {

/// The stand-in for NCCL and for CUDA IPC, among ranks that are threads of one process.
///
/// As in NCCL, a group of calls ends once each has met its match, and one that has none waits until
/// it is aborted. NCCL may also deadlock if a GPU starts two groups in another order than its peers
/// do, so here the GPU's alarm is raised if one starts before all its earlier ones have ended.
Fabric simulated_fabric(SimulatedGpu& device, const SimulatedOptions& options);

}  // namespace zerort::test
