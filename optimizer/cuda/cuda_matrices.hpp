#pragma once

#include <memory>

#include "optimizer/matrix_kernels.hpp"

namespace zerort {

/// Loads cuBLAS, which is too large to ask of every program. Throws Error if it is not there.
std::unique_ptr<MatrixKernels> open_cublas(int gpu);

}  // namespace zerort
