// Each parameter is cut into blocks from its first element, and no block has two owners. That is
// what makes the norm independent of the partitioning.
#pragma once

#include <cstddef>
#include <cstdint>

#include "zerort/numbers.hpp"

/// Arithmetic that is written once, and inlined into the scalar, SIMD and CUDA loops.
#ifdef __CUDACC__
#define ZERORT_ARITHMETIC __host__ __device__ __forceinline__
#else
#define ZERORT_ARITHMETIC __attribute__((always_inline)) inline
#endif

namespace zerort {

inline constexpr std::int64_t kBlock = 256;
/// Of every buffer that the engine lends or lays out, in bytes.
inline constexpr std::int64_t kAlignment = 256;

constexpr std::int64_t divide_up(std::int64_t value, std::int64_t by) {
  return value / by + (value % by != 0 ? 1 : 0);
}
constexpr std::int64_t round_up(std::int64_t value, std::int64_t to) {
  return divide_up(value, to) * to;
}
constexpr std::int64_t blocks_in(std::int64_t elements) { return divide_up(elements, kBlock); }
constexpr std::int64_t bytes_of(DType type, std::int64_t elements) {
  return static_cast<std::int64_t>(size_of(type)) * elements;
}
constexpr bool is_parameter_type(DType type) {
  return type == DType::f32 || type == DType::bf16 || type == DType::f16;
}
constexpr bool is_integer_type(DType type) {
  return !is_parameter_type(type) && type != DType::f64;
}

/// The address `elements` further on. Null stays null, since it stands for "none".
inline void* advance(void* data, DType type, std::int64_t elements) {
  return data == nullptr ? nullptr : static_cast<std::byte*>(data) + bytes_of(type, elements);
}
inline const void* advance(const void* data, DType type, std::int64_t elements) {
  return advance(const_cast<void*>(data), type, elements);
}

}  // namespace zerort
