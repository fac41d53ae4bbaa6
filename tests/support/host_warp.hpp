// Runs the GPU's kernels on the host, where the sanitizers can watch them.
#pragma once

#include <array>

#include "comm/cuda/peer_kernels.hpp"

namespace zerort::test {

struct HostWarp {
  template <class T>
  using Each = std::array<T, gpu::kLanes>;

  template <class Body>
  static void each(const Body& body) {
    for (int lane = 0; lane < gpu::kLanes; ++lane) body(lane);
  }
  template <class T>
  static Each<T> swap(const Each<T>& values, int mask) {
    Each<T> swapped;
    each([&](int lane) { swapped[lane] = values[lane ^ mask]; });
    return swapped;
  }
  static void add(std::int64_t* total, std::int64_t amount) { *total += amount; }
};

struct HostTeam {
  using Warp = HostWarp;

  int index;

  template <class Body>
  void each_warp(const Body& body) const {
    for (int warp = 0; warp < gpu::kTeamWarps; ++warp) body(warp);
  }
  template <class Body>
  void each_thread(const Body& body) const {
    HostWarp::each(body);
  }
  template <class Body>
  bool all_threads(const Body& body) const {
    bool all = true;
    HostWarp::each([&](int thread) { all = body(thread) && all; });
    return all;
  }
};

/// Backwards, since nothing may depend on the order.
template <class Kernel>
void run_on_host(const Kernel& kernel) {
  for (std::int64_t block = kernel.blocks(); block-- > 0;) kernel.template run<HostWarp>(block);
}

}  // namespace zerort::test
