// The few CUDA calls of programs that run on either device. They use the default stream, and the
// GPU that the engine has chosen.
#pragma once

#include <cstddef>
#include <memory>

namespace example {

std::shared_ptr<void> allocate_on_gpu(std::size_t bytes);
/// From the GPU's memory, or from ordinary host memory, which is free again when this returns.
void copy_to_gpu(void* to, const void* from, std::size_t bytes);
void wait_for_gpu();

}  // namespace example
