#include "common/gpu.hpp"

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace example {
namespace {

void check_cuda(cudaError_t result) {
  if (result == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(result));
}

}  // namespace

std::shared_ptr<void> allocate_on_gpu(std::size_t bytes) {
  void* data = nullptr;
  check_cuda(cudaMalloc(&data, bytes));
  return {data, cudaFree};
}

void copy_to_gpu(void* to, const void* from, std::size_t bytes) {
  if (bytes > 0) check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault));
}

void wait_for_gpu() { check_cuda(cudaDeviceSynchronize()); }

}  // namespace example
