#include "base/fail.hpp"
#include "comm/cuda/open_gpu.hpp"

namespace zerort {

OpenGpu open_gpu(Transport& /*transport*/) {
  fail(
      "the device is cuda, but this zerort was built without CUDA; configure it with "
      "-DZERORT_CUDA=ON");
}

}  // namespace zerort
