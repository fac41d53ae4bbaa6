#pragma once

#include <optional>

#include "comm/cuda/routes.hpp"
#include "device/cuda/cuda_device.hpp"

namespace zerort {

/// Collective. Maps every rank's window through CUDA IPC. Nothing on all ranks if any cannot:
/// across hosts, without peer access, between threads of one process, or with ZERORT_PEER_MEMORY=0.
std::optional<PeerWindows> map_peer_windows(CudaDevice& device, Transport& transport);

}  // namespace zerort
