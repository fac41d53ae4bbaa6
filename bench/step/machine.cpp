#include "machine.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include "common/gpu.hpp"

namespace bench {
namespace {

constexpr std::size_t kStreamedFloats = 64 << 20;

std::shared_ptr<float[]> touched_floats(std::size_t count) {
  void* data = std::aligned_alloc(2 << 20, count * sizeof(float));
  if (data == nullptr) throw std::bad_alloc();
  madvise(data, count * sizeof(float), MADV_HUGEPAGE);
  std::memset(data, 1, count * sizeof(float));
  return {static_cast<float*>(data), std::free};
}

#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
void add_arrays(float* a, const float* b, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) a[i] += b[i];
}

void copy_array(float* a, const float* b, std::size_t count) {
  std::memcpy(a, b, count * sizeof(float));
}

}  // namespace

StreamingArrays::StreamingArrays()
    : a_(touched_floats(kStreamedFloats)), b_(touched_floats(kStreamedFloats)) {}

double StreamingArrays::bandwidth(const zerort::World& world) const {
  const std::size_t share = kStreamedFloats / world.threads();
  double best = 0;
  for (const auto& [loop, streams] : {std::pair(&add_arrays, 3), std::pair(&copy_array, 2)}) {
    const double seconds = seconds_for(world, [&, each = loop] {
      std::vector<std::jthread> helpers;
      for (int thread = 1; thread < world.threads(); ++thread) {
        helpers.emplace_back(each, a_.get() + thread * share, b_.get() + thread * share, share);
      }
      each(a_.get(), b_.get(), share);
    });
    best = std::max(best, streams * static_cast<double>(kStreamedFloats * sizeof(float)) / seconds);
  }
  return best;
}

double gpu_bandwidth(const zerort::World& world) {
  constexpr std::size_t kBytes = 512 << 20;
  constexpr int kCopies = 20;
  const auto a = example::allocate_on_gpu(kBytes);
  const auto b = example::allocate_on_gpu(kBytes);
  const auto copy = [&] {
    for (int i = 0; i < kCopies; ++i) example::copy_to_gpu(a.get(), b.get(), kBytes);
    example::wait_for_gpu();
  };
  copy();
  return 2.0 * kCopies * kBytes / seconds_for(world, copy);
}

std::int64_t bytes_through_disks() {
  std::ifstream counters("/proc/self/io");
  std::int64_t total = 0;
  std::int64_t count = 0;
  for (std::string name; counters >> name >> count;) {
    if (name == "read_bytes:" || name == "write_bytes:") total += count;
  }
  return total;
}

}  // namespace bench
