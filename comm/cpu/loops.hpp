// The CPU's inner loops, on one thread and in the widest instruction set that the machine has.
// Call them under StrictFloats, as for_each_range() does.
#pragma once

#include <cstdint>
#include <span>

#include "comm/kernels.hpp"

namespace zerort::cpu {

/// Adds `count` elements of each source, from element `begin` on, into `sum` from there on.
void accumulate(std::span<const void* const> sources, DType type, const Sum& sum,
                std::int64_t begin, std::int64_t count);

/// Replaces those elements of every buffer with the sum that accumulate() makes of them.
void sum_into_all(std::span<void* const> buffers, DType type, std::int64_t begin,
                  std::int64_t count);

/// Does `count` of the task's elements, from element `begin` on.
void convert(const ConvertTask& task, std::int64_t begin, std::int64_t count);

}  // namespace zerort::cpu
