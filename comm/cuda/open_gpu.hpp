// The way in to CUDA. A build without it has open_gpu_not_built.cpp in place of open_gpu.cpp.
#pragma once

#include <memory>

#include "comm/communicator.hpp"
#include "comm/cuda/gpu_kernels.hpp"
#include "device/cuda/gpu.hpp"

namespace zerort {

/// A rank's GPU. Its communicators must go before it does.
struct OpenGpu {
  std::unique_ptr<Gpu> device;
  std::unique_ptr<GpuKernels> kernels;
  Connect connect;
};

/// Collective. Throws InputError on every rank unless each has a GPU of its own.
OpenGpu open_gpu(Transport& transport);

}  // namespace zerort
