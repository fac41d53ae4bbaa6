#pragma once

#include "device/cpu/cpu_device.hpp"
#include "optimizer/update_kernels.hpp"

namespace zerort {

class CpuUpdateKernels final : public UpdateKernels {
 public:
  CpuUpdateKernels(CpuDevice& device, int threads) : device_(device), threads_(threads) {}

  void update(const Rule& rule, float gradient_factor, std::vector<UpdateTask> tasks,
              Stream stream) override;

 private:
  CpuDevice& device_;
  int threads_;
};

}  // namespace zerort
