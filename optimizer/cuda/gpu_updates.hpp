#pragma once

#include <memory>

#include "device/cuda/gpu.hpp"
#include "optimizer/update_kernels.hpp"

namespace zerort {

/// For a device that open_gpu() gave.
std::unique_ptr<UpdateKernels> make_cuda_updates(Gpu& device);

}  // namespace zerort
