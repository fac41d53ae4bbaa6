#pragma once

#include <vector>

#include "comm/transport.hpp"
#include "device/cuda/cuda_device.hpp"

namespace zerort {

/// Fabric::map_windows through CUDA IPC. It gives none without NVLink, between threads of one
/// process, or with ZERORT_PEER_MEMORY=0.
std::vector<Buffer> map_peer_windows(CudaDevice& device, Transport& transport, std::int64_t bytes,
                                     const Allocate& allocate);

}  // namespace zerort
