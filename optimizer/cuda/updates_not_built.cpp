#include "optimizer/cuda/gpu_updates.hpp"

namespace zerort {

std::unique_ptr<UpdateKernels> make_cuda_updates(Gpu& /*device*/) {
  throw InputError("this zerort was built without CUDA");
}

}  // namespace zerort
