#pragma once

#include "comm/cuda/peer_kernels.hpp"
#include "device/cuda/launch.cuh"

namespace zerort::gpu {

/// A thread block, as a Shot sees it. A release that follows a barrier also publishes what the
/// block's other threads wrote before it, and an acquire before one serves them all.
struct CudaTeam {
  using Warp = CudaWarp;

  int index;

  template <class Body>
  ZERORT_KERNEL void each_warp(const Body& body) const {
    body(static_cast<int>(threadIdx.x / kLanes));
  }
  template <class Body>
  ZERORT_KERNEL void each_thread(const Body& body) const {
    __syncthreads();
    body(static_cast<int>(threadIdx.x));
  }
  template <class Body>
  ZERORT_KERNEL bool all_threads(const Body& body) const {
    return __syncthreads_and(body(static_cast<int>(threadIdx.x))) != 0;
  }
};

}  // namespace zerort::gpu
