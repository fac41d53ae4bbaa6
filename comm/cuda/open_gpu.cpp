#include "comm/cuda/open_gpu.hpp"

#include <cstdlib>
#include <map>
#include <utility>

#include "base/fail.hpp"
#include "comm/consensus.hpp"
#include "comm/cuda/cuda_kernels.hpp"
#include "comm/cuda/cuda_windows.hpp"
#include "comm/cuda/gpu_communicator.hpp"
#include "comm/cuda/nccl_links.hpp"

namespace zerort {
namespace {

/// As NCCL tells GPUs apart, which lets a test give two ranks one GPU under two NCCL_HOSTIDs.
std::string identity_of(int gpu) {
  cudaDeviceProp properties{};
  check_cuda(cudaGetDeviceProperties(&properties, gpu), "cudaGetDeviceProperties");
  const char* host = std::getenv("NCCL_HOSTID");
  return std::string(properties.uuid.bytes, sizeof properties.uuid.bytes) + (host ? host : "");
}

void require_own_gpus(const Transport& transport, const std::vector<std::string>& identities) {
  std::map<std::string_view, int> users;
  for (int rank = 0; rank < transport.size(); ++rank) {
    const auto [first, is_new] = users.emplace(identities[rank], rank);
    if (is_new) continue;
    fail(
        "rank {} and rank {} have the same GPU, and each needs its own: start no more ranks on a "
        "host than it has GPUs, and call cudaSetDevice(world.local_rank()) before any other CUDA "
        "call",
        transport.job_rank(first->second), transport.job_rank(rank));
  }
}

Fabric fabric_of(CudaDevice& device) {
  const auto open_links = [&](const std::shared_ptr<Transport>& group) {
    NcclLibrary nccl{};
    Consensus(*group).together("the loading of NCCL", [&] { nccl = NcclLibrary::load(); });
    return std::make_unique<NcclLinks>(nccl, device.ordinal(), group);
  };
  return {open_links, std::bind_front(map_peer_windows, std::ref(device))};
}

}  // namespace

OpenGpu open_gpu(Transport& transport) {
  const Tag tag = "the choice of GPUs";
  const Consensus consensus(transport);
  std::unique_ptr<CudaDevice> device;
  std::string identity;
  consensus.together(tag, [&] {
    device = std::make_unique<CudaDevice>(choose_gpu(transport.local_rank()));
    identity = identity_of(device->ordinal());
  });
  require_own_gpus(transport, consensus.gather_text(tag, identity));

  auto kernels = std::make_unique<CudaKernels>(*device);
  Connect connect = connect_gpus(*device, *kernels, fabric_of(*device));
  return {std::move(device), std::move(kernels), std::move(connect)};
}

}  // namespace zerort
