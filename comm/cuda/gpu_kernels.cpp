#include "comm/cuda/gpu_kernels.hpp"

#include <bit>
#include <utility>

namespace zerort {
namespace {

/// Makes `task` the next row of `rows`, if it lies where that one would.
bool add_row(gpu::ConvertRows& rows, const ConvertTask& task) {
  if (task.count != rows.length || task.from_type != rows.from_type ||
      task.to_type != rows.to_type || task.scale != rows.scale) {
    return false;
  }
  const std::int64_t row = blocks_in(rows.count) / blocks_in(rows.length);
  const auto from = std::bit_cast<std::int64_t>(task.from) - std::bit_cast<std::int64_t>(rows.from);
  const auto to = std::bit_cast<std::int64_t>(task.to) - std::bit_cast<std::int64_t>(rows.to);
  if (row == 1 && std::in_range<std::int32_t>(from) && std::in_range<std::int32_t>(to) &&
      (task.from == nullptr) == (rows.from == nullptr)) {
    rows.from_stride = static_cast<std::int32_t>(from);
    rows.to_stride = static_cast<std::int32_t>(to);
  }
  if (from != row * rows.from_stride || to != row * rows.to_stride) return false;
  rows.count += round_up(task.count, kBlock);
  return true;
}

}  // namespace

void GpuKernels::accumulate(std::vector<AccumulateTask> tasks, Stream stream) {
  std::vector<gpu::ReduceSlice> slices;
  slices.reserve(tasks.size());
  for (const AccumulateTask& task : tasks) {
    slices.push_back({{0, task.type, task.count, task.source, task.sum}, 0});
  }
  add(slices, {}, stream);
}

void GpuKernels::convert(std::vector<ConvertTask> tasks, Stream stream) {
  std::vector<gpu::ConvertRows> all;
  for (const ConvertTask& task : tasks) {
    const bool same = task.from == task.to && task.from_type == task.to_type && task.scale == 1;
    if (same || task.count == 0 || (!all.empty() && add_row(all.back(), task))) continue;
    all.push_back({task.from, task.to, round_up(task.count, kBlock), task.count, 0, 0, task.scale,
                   task.from_type, task.to_type});
  }
  gpu::in_batches<gpu::ConvertRows>(
      all, [&](const auto& batch) { launch(gpu::ConvertKernel{batch}, stream); });
}

void GpuKernels::add_exactly(const double* terms, std::int64_t count, ExactSum* sum,
                             Stream stream) {
  if (count > 0) launch(gpu::ExactSumKernel{terms, count, sum}, stream);
}

void GpuKernels::add(std::span<const gpu::ReduceSlice> slices, const gpu::Inbox& inbox,
                     Stream stream) {
  gpu::in_batches(slices, [&](const auto& batch) {
    if (inbox.ranks == 1) return launch(gpu::SumKernel<1>{batch, inbox}, stream);
    launch(gpu::SumKernel<gpu::kTermsInFlight>{batch, inbox}, stream);
  });
}

}  // namespace zerort
