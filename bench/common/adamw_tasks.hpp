// AdamW's update of BF16 weights, in each kind of state, for the benchmarks of kernels.
#pragma once

#include <array>

#include "optimizer/update_kernels.hpp"

namespace bench {

struct AdamWTask {
  const char* name;
  /// Read and written, for each element.
  double bytes;
  zerort::UpdateTask task;
};

/// `floats` has arrays of floats, which have room for any encoding.
inline std::array<AdamWTask, 2> adamw_tasks(const zerort::UpdateTask& floats) {
  using enum zerort::Encoding::Kind;
  std::array<AdamWTask, 2> tasks{
      {{"AdamW", 4 + 2 * 12.125, floats}, {"compact AdamW", 4 + 2 * 5.0625, floats}}};
  tasks[0].task.master_encoding.kind = split_master;
  zerort::UpdateTask& compact = tasks[1].task;
  compact.master_encoding.kind = compact_master;
  compact.moment_encodings[0].kind = relative_moment;
  compact.moment_encodings[1].kind = squares;
  compact.rounding = zerort::Rounding::stochastic(0, 1);
  return tasks;
}

}  // namespace bench
