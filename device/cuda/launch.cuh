// Runs the kernels that grid.hpp describes on a GPU.
#pragma once

#include "device/cuda/cuda_device.hpp"
#include "device/cuda/grid.hpp"

namespace zerort::gpu {

struct CudaWarp {
  template <class T>
  struct Each {
    ZERORT_KERNEL T& operator[](int /*lane*/) { return mine; }
    T mine;
  };

  template <class Body>
  static ZERORT_KERNEL void each(const Body& body) {
    body(static_cast<int>(threadIdx.x % kLanes));
  }
  template <class T>
  static ZERORT_KERNEL Each<T> swap(const Each<T>& value, int mask) {
    return {__shfl_xor_sync(0xFFFFFFFF, value.mine, mask)};
  }
  static ZERORT_KERNEL void add(std::int64_t* total, std::int64_t amount) {
    atomicAdd(reinterpret_cast<unsigned long long*>(total), amount);
  }
};

inline constexpr int kGridWarps = 8;

// Without __grid_constant__, indexing the tasks would copy them all into each thread's memory.
template <class Kernel>
__global__ void __launch_bounds__(kGridWarps* kLanes)
    run_blocks(const __grid_constant__ Kernel kernel) {
  const std::int64_t block = std::int64_t{blockIdx.x} * kGridWarps + threadIdx.x / kLanes;
  if (block < kernel.blocks()) kernel.template run<CudaWarp>(block);
}

template <class Kernel>
void launch_grid(const CudaDevice& device, void (*entry)(Kernel), const Kernel& kernel,
                 std::int64_t teams, int warps, Stream stream) {
  static_assert(sizeof(Kernel) <= 4096, "too large for a launch's arguments");
  const CurrentGpu current(device.ordinal());
  void* arguments[] = {const_cast<Kernel*>(&kernel)};
  check_cuda(
      cudaLaunchKernel(entry, dim3(teams), dim3(warps * kLanes), arguments, 0, cuda_stream(stream)),
      "a kernel's launch");
}

/// A grid's 2^31 thread blocks cover 2^42 elements, so no kernel needs a loop.
template <class Kernel>
void launch_blocks(const CudaDevice& device, const Kernel& kernel, Stream stream) {
  launch_grid(device, run_blocks<Kernel>, kernel, divide_up(kernel.blocks(), kGridWarps),
              kGridWarps, stream);
}

}  // namespace zerort::gpu
