// What the machine can do.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <zerort/zerort.hpp>

namespace bench {

/// Collective. The time from when all ranks start `work` until all have finished it.
template <class Work>
double seconds_for(const zerort::World& world, const Work& work) {
  world.barrier();
  const auto start = std::chrono::steady_clock::now();
  work();
  world.barrier();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// Two arrays far larger than any cache, on huge pages as the engine's own state is.
class StreamingArrays {
 public:
  StreamingArrays();

  /// Collective. Bytes read and written a second by each rank, while all ranks stream at once with
  /// all their threads: the better of a copy and of `a += b`.
  double bandwidth(const zerort::World& world) const;

 private:
  std::shared_ptr<float[]> a_;
  std::shared_ptr<float[]> b_;
};

/// Collective. Bytes read and written a second by a copy within this rank's GPU.
double gpu_bandwidth(const zerort::World& world);

/// What this process has read from disks and written to them, by the system's count.
std::int64_t bytes_through_disks();

}  // namespace bench
