#pragma once

#include <span>

#include "comm/cuda/peer_kernels.hpp"
#include "comm/kernels/kernels.hpp"

namespace zerort {

/// Packs tasks into launches, and leaves the launching to CUDA or to the tests' simulated GPU.
class GpuKernels : public Kernels {
 public:
  void accumulate(std::vector<AccumulateTask> tasks, Stream stream) final;
  void convert(std::vector<ConvertTask> tasks, Stream stream) final;
  void add_exactly(const double* terms, std::int64_t count, ExactSum* sum, Stream stream) final;
  /// Adds each slice's source and what the other ranks have put in `inbox`, in rank order.
  void add(std::span<const gpu::ReduceSlice> slices, const gpu::Inbox& inbox, Stream stream);

  virtual void launch(const gpu::SumKernel<1>& kernel, Stream stream) = 0;
  virtual void launch(const gpu::SumKernel<gpu::kTermsInFlight>& kernel, Stream stream) = 0;
  virtual void launch(const gpu::ConvertKernel& kernel, Stream stream) = 0;
  virtual void launch(const gpu::ExactSumKernel& kernel, Stream stream) = 0;
  virtual void launch(const gpu::Shot& shot, Stream stream) = 0;
};

}  // namespace zerort
