#include "runtime/backend.hpp"

#include <utility>

#include "comm/cpu/cpu_communicator.hpp"
#include "comm/cpu/cpu_kernels.hpp"
#include "comm/cuda/open_gpu.hpp"
#include "optimizer/cpu/cpu_update_kernels.hpp"
#include "optimizer/cuda/gpu_updates.hpp"

namespace zerort {

Backend make_backend(const BackendOptions& options) {
  if (options.device == DeviceKind::cuda) {
    OpenGpu gpu = open_gpu(options.ranks);
    std::unique_ptr<UpdateKernels> updates = make_cuda_updates(*gpu.device);
    return {std::move(gpu.device), std::move(gpu.kernels), std::move(updates),
            std::move(gpu.connect)};
  }
  auto device = std::make_unique<CpuDevice>(options.overlap);
  CpuDevice& cpu = *device;
  const auto timeline = std::make_shared<Timeline>();
  return {std::move(device), std::make_unique<CpuKernels>(cpu, options.threads),
          std::make_unique<CpuUpdateKernels>(cpu, options.threads),
          [&cpu, timeline](std::shared_ptr<Transport> transport, const auto& /*log*/) {
            return std::make_unique<CpuCommunicator>(cpu, std::move(transport), timeline.get());
          },
          timeline};
}

}  // namespace zerort
