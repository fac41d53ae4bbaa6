#include "comm/cuda/gpu_kernels.hpp"

namespace zerort {

void GpuKernels::accumulate(std::vector<AccumulateTask> tasks, Stream stream) {
  std::vector<gpu::ReduceSlice> slices;
  slices.reserve(tasks.size());
  for (const AccumulateTask& task : tasks) {
    slices.push_back({{0, task.type, task.count, task.source, task.sum}, 0});
  }
  add(slices, {}, stream);
}

void GpuKernels::convert(std::vector<ConvertTask> tasks, Stream stream) {
  std::erase_if(tasks, [](const ConvertTask& task) {
    return task.from == task.to && task.from_type == task.to_type && task.scale == 1;
  });
  gpu::in_batches<ConvertTask>(
      tasks, [&](const auto& batch) { launch(gpu::ConvertKernel{batch}, stream); });
}

void GpuKernels::add_exactly(const double* terms, std::int64_t count, ExactSum* sum,
                             Stream stream) {
  if (count > 0) launch(gpu::ExactSumKernel{terms, count, sum}, stream);
}

void GpuKernels::add(std::span<const gpu::ReduceSlice> slices, const gpu::Inbox& inbox,
                     Stream stream) {
  gpu::in_batches(slices, [&](const auto& batch) { launch(gpu::SumKernel{batch, inbox}, stream); });
}

}  // namespace zerort
