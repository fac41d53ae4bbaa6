#pragma once

#include "comm/cuda/gpu_kernels.hpp"
#include "device/cuda/cuda_device.hpp"

namespace zerort {

class CudaKernels final : public GpuKernels {
 public:
  explicit CudaKernels(const CudaDevice& device) : device_(device) {}

  void launch(const gpu::SumKernel<1>& kernel, Stream stream) override;
  void launch(const gpu::SumKernel<gpu::kTermsInFlight>& kernel, Stream stream) override;
  void launch(const gpu::ConvertKernel& kernel, Stream stream) override;
  void launch(const gpu::ExactSumKernel& kernel, Stream stream) override;
  void launch(const gpu::Shot& shot, Stream stream) override;

 private:
  const CudaDevice& device_;
};

}  // namespace zerort
