#include <algorithm>
#include <cstring>
#include <type_traits>

#include "comm/cpu/loops.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "comm/cpu/loops_simd.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace zerort::HWY_NAMESPACE {
namespace {

using Sources = std::span<const void* const>;
/// The elements in a cache line.
template <class T>
constexpr std::int64_t kLine = 64 / sizeof(T);
constexpr int kStripes = 8;
using DoubleTag = hn::CappedTag<double, kStripes>;

/// fold_sum() of the squares at `values`, `values + Stride` and so on, in each lane.
template <int Stride>
hn::Vec<DoubleTag> fold_squares(const float* values) {
  if constexpr (Stride == kBlock) {
    const auto wide = hn::PromoteTo(DoubleTag(), hn::LoadU(hn::Rebind<float, DoubleTag>(), values));
    return wide * wide;
  } else {
    return fold_squares<Stride * 2>(values) + fold_squares<Stride * 2>(values + Stride);
  }
}

double block_squares(const float* block) {
  double stripes[kStripes];
  for (std::size_t stripe = 0; stripe < kStripes; stripe += hn::Lanes(DoubleTag())) {
    hn::StoreU(fold_squares<kStripes>(block + stripe), DoubleTag(), stripes + stripe);
  }
  return fold_sum<kStripes>([&](int stripe) { return stripes[stripe]; });
}

/// Adds `Width` vectors or scalars at element `at`, and leaves the result at `out`.
template <class Access, int Width, class Term, class Out>
void add_at(Sources sources, const Out* start, std::int64_t at, Out* out) {
  constexpr std::int64_t kStep = std::is_same_v<Access, Scalars> ? 1 : kLanes;
  typename Access::Value totals[Width] = {};
  if (start != nullptr) {
#pragma GCC unroll 4
    for (int i = 0; i < Width; ++i) totals[i] = Access::get(start + at + i * kStep);
  }
  for (const void* source : sources) {
    const Term* terms = static_cast<const Term*>(source) + at;
#pragma GCC unroll 4
    for (int i = 0; i < Width; ++i) totals[i] = totals[i] + Access::get(terms + i * kStep);
  }
#pragma GCC unroll 4
  for (int i = 0; i < Width; ++i) Access::put(totals[i], out + i * kStep);
}

template <class Term, class Out>
void add_range(Sources sources, const Out* start, std::int64_t at, std::int64_t count, Out* out) {
  std::int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    for (std::int64_t line = 0; start != nullptr && line < 4 * kLanes; line += kLine<Out>) {
      prefetch_ahead(start + at + i + line);
    }
    add_at<Vectors, 4, Term>(sources, start, at + i, out + i);
  }
  for (; i + kLanes <= count; i += kLanes) {
    add_at<Vectors, 1, Term>(sources, start, at + i, out + i);
  }
  for (; i < count; ++i) add_at<Scalars, 1, Term>(sources, start, at + i, out + i);
}

template <class Term, class Out>
HWY_FLATTEN void add_floats(Sources sources, const Sum& sum, std::int64_t begin, std::int64_t end) {
  auto* values = static_cast<Out*>(sum.values);
  const Out* start = sum.replace ? nullptr : values;
  const bool changes = values != nullptr && (sum.replace || !sources.empty());
  if (sum.squares == nullptr) {
    if (!changes) return;
    // A step's first gradients: their sum is not read until a whole backward pass later.
    if constexpr (!std::is_same_v<Term, Out>) {
      if (sum.replace && StreamedVectors::suits(values + begin, end - begin)) {
        for (; begin + 4 * kLanes <= end; begin += 4 * kLanes) {
          add_at<StreamedVectors, 4, Term>(sources, start, begin, values + begin);
        }
        hwy::FlushStream();
      }
    }
    add_range<Term>(sources, start, begin, end - begin, values + begin);
    return;
  }
  if constexpr (std::is_same_v<Out, float>) {
    // A block at a time, so that the squares are taken while it is in the first cache.
    alignas(64) float scratch[kBlock];
    for (std::int64_t at = begin; at < end; at += kBlock) {
      const std::int64_t count = std::min(kBlock, end - at);
      float* block = changes ? values + at : scratch;
      add_range<Term>(sources, start, at, count, block);
      if (count < kBlock) {
        std::memmove(scratch, block, count * sizeof(float));
        std::fill(scratch + count, scratch + kBlock, 0.0F);
        block = scratch;
      }
      sum.squares[at / kBlock] = block_squares(block);
    }
  }
}

template <class T>
void add_plainly(Sources sources, const Sum& sum, std::int64_t begin, std::int64_t end) {
  auto* values = static_cast<T*>(sum.values);
  for (std::int64_t i = begin; i < end; ++i) {
    T total = sum.replace ? T{} : values[i];
    for (const void* source : sources) total += static_cast<const T*>(source)[i];
    values[i] = total;
  }
}

template <class Term>
void add_halves(Sources sources, const Sum& sum, std::int64_t begin, std::int64_t end) {
  if (sum.type == DType::f32) return add_floats<Term, float>(sources, sum, begin, end);
  add_floats<Term, Term>(sources, sum, begin, end);
}

void accumulate_range(Sources sources, DType type, const Sum& sum, std::int64_t begin,
                      std::int64_t end) {
  // Integers are added as unsigned, which wraps where signed would be undefined.
  switch (type) {
    case DType::f32:
      return add_floats<float, float>(sources, sum, begin, end);
    case DType::bf16:
      return add_halves<BFloat16>(sources, sum, begin, end);
    case DType::f16:
      return add_halves<Float16>(sources, sum, begin, end);
    case DType::f64:
      return add_plainly<double>(sources, sum, begin, end);
    case DType::i32:
      return add_plainly<std::uint32_t>(sources, sum, begin, end);
    case DType::i64:
      return add_plainly<std::uint64_t>(sources, sum, begin, end);
    case DType::u8:
      return add_plainly<std::uint8_t>(sources, sum, begin, end);
  }
}

/// A line that is fetched for writing crosses between cores once, and not once more to be owned.
void prefetch_for_writing(const void* address) {
#if defined(__x86_64__)
  asm("prefetchw (%0)" : : "r"(address));  // The builtin needs a flag that no Highway target sets.
#else
  __builtin_prefetch(address, 1);
#endif
}

/// Returns where it stopped, short of a tail.
template <class T>
HWY_FLATTEN std::int64_t sum_floats_into_all(std::span<void* const> buffers, std::int64_t at,
                                             std::int64_t end) {
  constexpr std::int64_t kStep = 4 * kLanes;
  constexpr std::int64_t kAhead = 32 * kLine<T>;
  for (; at + kStep <= end; at += kStep) {
    alignas(64) T sums[kStep];
    add_at<Vectors, 4, T, T>(buffers, nullptr, at, sums);
    for (void* buffer : buffers) {
      T* values = static_cast<T*>(buffer) + at;
      std::memcpy(values, sums, sizeof sums);
      if (at + kAhead + kStep > end) continue;
      for (std::int64_t i = 0; i < kStep; i += kLine<T>) prefetch_for_writing(values + kAhead + i);
    }
  }
  return at;
}

void sum_range_into_all(std::span<void* const> buffers, DType type, std::int64_t at,
                        std::int64_t end) {
  if (type == DType::f32) at = sum_floats_into_all<float>(buffers, at, end);
  if (type == DType::bf16) at = sum_floats_into_all<BFloat16>(buffers, at, end);
  if (type == DType::f16) at = sum_floats_into_all<Float16>(buffers, at, end);
  accumulate_range(buffers, type, {buffers[0], type}, at, end);
  for (void* buffer : buffers.subspan(1)) {
    std::memcpy(advance(buffer, type, at), advance(buffers[0], type, at), bytes_of(type, end - at));
  }
}

template <class From, class To>
HWY_FLATTEN void convert_floats(const From* from, To* to, std::int64_t count, float scale,
                                cpu::Stores stores) {
  std::int64_t i = 0;
  if (stores == cpu::Stores::streamed && StreamedVectors::suits(to, count)) {
    for (; i + kLanes <= count; i += kLanes) StreamedVectors::put(load(from + i) * scale, to + i);
    hwy::FlushStream();
  }
  for (; i + kLanes <= count; i += kLanes) store(load(from + i) * scale, to + i);
  for (; i < count; ++i) Scalars::put(Scalars::get(from + i) * scale, to + i);
}

template <class From>
void convert_from(const ConvertTask& task, cpu::Stores stores) {
  const auto* from = static_cast<const From*>(task.from);
  if (task.to_type == DType::f32) {
    convert_floats(from, static_cast<float*>(task.to), task.count, task.scale, stores);
  } else if (task.to_type == DType::bf16) {
    convert_floats(from, static_cast<BFloat16*>(task.to), task.count, task.scale, stores);
  } else {
    convert_floats(from, static_cast<Float16*>(task.to), task.count, task.scale, stores);
  }
}

void convert_all(const ConvertTask& task, cpu::Stores stores) {
  if (task.from_type == DType::f32) return convert_from<float>(task, stores);
  if (task.from_type == DType::bf16) return convert_from<BFloat16>(task, stores);
  convert_from<Float16>(task, stores);
}

}  // namespace
}  // namespace zerort::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace zerort {

HWY_EXPORT(accumulate_range);
HWY_EXPORT(sum_range_into_all);
HWY_EXPORT(convert_all);

void cpu::accumulate(std::span<const void* const> sources, DType type, const Sum& sum,
                     std::int64_t begin, std::int64_t count) {
  HWY_DYNAMIC_DISPATCH(accumulate_range)(sources, type, sum, begin, begin + count);
}

void cpu::sum_into_all(std::span<void* const> buffers, DType type, std::int64_t begin,
                       std::int64_t count) {
  HWY_DYNAMIC_DISPATCH(sum_range_into_all)(buffers, type, begin, begin + count);
}

void cpu::convert_with(Stores stores, const ConvertTask& task, std::int64_t begin,
                       std::int64_t count) {
  const void* from = advance(task.from, task.from_type, begin);
  void* to = advance(task.to, task.to_type, begin);
  if (task.from_type != task.to_type || task.scale != 1) {
    const ConvertTask part{from, task.from_type, to, task.to_type, count, task.scale};
    HWY_DYNAMIC_DISPATCH(convert_all)(part, stores);
  } else if (from == nullptr) {
    std::memset(to, 0, bytes_of(task.to_type, count));
  } else if (from != to) {
    std::memcpy(to, from, bytes_of(task.to_type, count));
  }
}

}  // namespace zerort
#endif
