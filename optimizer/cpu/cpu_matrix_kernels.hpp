#pragma once

#include "device/cpu/cpu_device.hpp"
#include "optimizer/matrix_kernels.hpp"

namespace zerort {

/// The result is cut into tiles of a fixed size, so its bits do not depend on the threads.
class CpuMatrixKernels final : public MatrixKernels {
 public:
  CpuMatrixKernels(CpuDevice& device, int threads) : device_(device), threads_(threads) {}

  void multiply(const Product& product, Stream stream) override;

 private:
  CpuDevice& device_;
  int threads_;
};

}  // namespace zerort
