#include "comm/cpu/cpu_kernels.hpp"

#include <utility>

#include "comm/cpu/loops.hpp"
#include "device/cpu/parallel.hpp"

namespace zerort {

void CpuKernels::accumulate(std::vector<AccumulateTask> tasks, Stream stream) {
  device_.run(stream, [this, tasks = std::move(tasks)] {
    for_each_range(tasks, threads_,
                   [](const AccumulateTask& task, std::int64_t begin, std::int64_t count) {
                     const std::span sources(&task.source, task.source == nullptr ? 0 : 1);
                     cpu::accumulate(sources, task.type, task.sum, begin, count);
                   });
  });
}

void CpuKernels::convert(std::vector<ConvertTask> tasks, Stream stream) {
  device_.run(stream,
              [this, tasks = std::move(tasks)] { for_each_range(tasks, threads_, cpu::convert); });
}

void CpuKernels::add_exactly(const double* terms, std::int64_t count, ExactSum* sum,
                             Stream stream) {
  device_.run(stream, [=] {
    for (std::int64_t i = 0; i < count; ++i) sum->add(terms[i]);
  });
}

}  // namespace zerort
