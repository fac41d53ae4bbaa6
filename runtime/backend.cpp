#include "runtime/backend.hpp"

#include <utility>

#include "base/fail.hpp"
#include "comm/cpu/cpu_communicator.hpp"
#include "comm/cpu/cpu_kernels.hpp"
#include "optimizer/cpu/cpu_update_kernels.hpp"

namespace zerort {

Backend make_backend(const BackendOptions& options) {
  if (options.device != DeviceKind::cpu) fail("zerort.device is cuda, but this build has no CUDA");
  auto device = std::make_unique<CpuDevice>(options.overlap);
  CpuDevice& cpu = *device;
  const auto timeline = std::make_shared<Timeline>();
  return {std::move(device), std::make_unique<CpuKernels>(cpu, options.threads),
          std::make_unique<CpuUpdateKernels>(cpu, options.threads),
          [&cpu, timeline](std::shared_ptr<Transport> transport) {
            return std::make_unique<CpuCommunicator>(cpu, std::move(transport), timeline.get());
          },
          timeline};
}

}  // namespace zerort
