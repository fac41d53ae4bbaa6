#include "comm/cuda/cuda_kernels.hpp"
#include "comm/cuda/team.cuh"

namespace zerort {
namespace gpu {

__global__ void __launch_bounds__(kTeamWarps* kLanes, 1)
    run_shot(const __grid_constant__ Shot shot) {
  const CudaTeam team{static_cast<int>(blockIdx.x)};
  shot.send(team);
  shot.receive(team);
}

}  // namespace gpu

void CudaKernels::launch(const gpu::SumKernel<1>& kernel, Stream stream) {
  gpu::launch_blocks(device_, kernel, stream);
}

void CudaKernels::launch(const gpu::SumKernel<gpu::kTermsInFlight>& kernel, Stream stream) {
  gpu::launch_blocks(device_, kernel, stream);
}

void CudaKernels::launch(const gpu::ConvertKernel& kernel, Stream stream) {
  gpu::launch_blocks(device_, kernel, stream);
}

void CudaKernels::launch(const gpu::ExactSumKernel& kernel, Stream stream) {
  gpu::launch_blocks(device_, kernel, stream);
}

void CudaKernels::launch(const gpu::Shot& shot, Stream stream) {
  gpu::launch_grid(device_, gpu::run_shot, shot, shot.teams(), gpu::kTeamWarps, stream);
}

}  // namespace zerort
