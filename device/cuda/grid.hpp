// How kernels cover their tasks. A warp takes one block of 256 elements, and each lane eight of
// them, which is 16 bytes of BF16.
//
// A kernel is a struct of its arguments, whose run<Warp>(block) does one warp's work. `Warp` has:
//   Each<T>            a T for each lane, indexed by the lane
//   each(body)         calls body(lane) for each lane
//   swap(value, mask)  gives each lane the value of lane ^ mask
//   add(total, n)      an atomic addition
// launch.cuh has the GPU's. The tests have one whose lanes are a loop, and run the same kernels.
#pragma once

#include <cstdint>
#include <span>

#include "base/blocks.hpp"

#ifdef __CUDACC__
#define ZERORT_KERNEL __device__ __forceinline__
#else
#define ZERORT_KERNEL inline
#endif

/// An array stays in registers only if every loop over it is unrolled.
#ifdef __CUDA_ARCH__
#define ZERORT_UNROLL _Pragma("unroll")
#else
#define ZERORT_UNROLL
#endif

namespace zerort::gpu {

inline constexpr int kLanes = 32;
inline constexpr int kOctet = 8;
static_assert(kLanes * kOctet == kBlock);

/// Aligned so that it moves in 16-byte accesses.
template <class T>
struct alignas(sizeof(T) == 1 ? 8 : 16) Octet {
  T at[kOctet];
};

/// A lane's elements: eight, or at the end of a task, fewer or none.
struct Place {
  ZERORT_KERNEL Place(std::int64_t block, int lane, std::int64_t elements) {
    const std::int64_t start = block * kBlock + lane * kOctet;
    first = start < elements ? start : elements;
    count = elements - first < kOctet ? static_cast<int>(elements - first) : kOctet;
  }

  /// A caller's own buffer need not be aligned.
  template <class T>
  ZERORT_KERNEL bool is_octet(const T* address) const {
    return count == kOctet && reinterpret_cast<std::uintptr_t>(address) % alignof(Octet<T>) == 0;
  }

  std::int64_t first;
  int count;
};

/// What lies past the end reads as zero.
template <class T>
ZERORT_KERNEL Octet<T> load(const void* data, Place place) {
  const T* from = static_cast<const T*>(data) + place.first;
  if (place.is_octet(from)) return *reinterpret_cast<const Octet<T>*>(from);
  Octet<T> values{};
  ZERORT_UNROLL
  for (int i = 0; i < kOctet; ++i) {
    if (i < place.count) values.at[i] = from[i];
  }
  return values;
}

template <class T>
ZERORT_KERNEL void store(const Octet<T>& values, void* data, Place place) {
  T* to = static_cast<T*>(data) + place.first;
  if (place.is_octet(to)) {
    *reinterpret_cast<Octet<T>*>(to) = values;
    return;
  }
  ZERORT_UNROLL
  for (int i = 0; i < kOctet; ++i) {
    if (i < place.count) to[i] = values.at[i];
  }
}

template <class To, class From>
ZERORT_KERNEL Octet<To> cast(const Octet<From>& values) {
  Octet<To> result;
  ZERORT_UNROLL
  for (int i = 0; i < kOctet; ++i) result.at[i] = static_cast<To>(values.at[i]);
  return result;
}

// A warp takes these branches as one, which costs nothing beside the access, and lets one launch
// serve tasks of every type.

ZERORT_KERNEL Octet<float> load_floats(const void* data, DType type, Place place) {
  if (type == DType::f32) return load<float>(data, place);
  if (type == DType::bf16) return cast<float>(load<BFloat16>(data, place));
  return cast<float>(load<Float16>(data, place));
}

ZERORT_KERNEL void store_floats(const Octet<float>& values, void* data, DType type, Place place) {
  if (type == DType::f32) return store(values, data, place);
  if (type == DType::bf16) return store(cast<BFloat16>(values), data, place);
  store(cast<Float16>(values), data, place);
}

/// The tasks of one launch, which travel in its 4 KiB of arguments. A task has a `count`.
template <class Task>
class Batch {
 public:
  static constexpr int kCapacity = 3840 / (sizeof(Task) + sizeof(std::int64_t));

  bool full() const { return size_ == kCapacity; }
  void add(const Task& task) {
    tasks_[size_] = task;
    starts_[size_++] = blocks_;
    blocks_ += blocks_in(task.count);
  }
  ZERORT_ARITHMETIC std::int64_t blocks() const { return blocks_; }

  /// The task that has the batch's `block`, which becomes the block's number within that task.
  ZERORT_KERNEL const Task& find(std::int64_t& block) const {
    int low = 0;
    for (int high = size_; high - low > 1;) {
      const int middle = (low + high) / 2;
      (starts_[middle] <= block ? low : high) = middle;
    }
    block -= starts_[low];
    return tasks_[low];
  }

 private:
  int size_ = 0;
  std::int64_t blocks_ = 0;
  std::int64_t starts_[kCapacity]{};
  Task tasks_[kCapacity]{};
};

/// Calls `launch(batch)` until every task that has elements has been in a batch.
template <class Task, class Launch>
void in_batches(std::span<const Task> tasks, const Launch& launch) {
  for (auto task = tasks.begin(); task != tasks.end();) {
    Batch<Task> batch;
    for (; task != tasks.end() && !batch.full(); ++task) {
      if (task->count > 0) batch.add(*task);
    }
    if (batch.blocks() > 0) launch(batch);
  }
}

}  // namespace zerort::gpu
