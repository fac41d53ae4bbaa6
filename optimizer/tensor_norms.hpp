#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "optimizer/parts.hpp"

namespace zerort {

/// The norms of whole tensors that lie in pieces on many ranks. They are summed as the gradient's
/// is, so their bits do not depend on the number of data-parallel ranks.
class TensorNorms {
 public:
  struct Tensor {
    Stored kind;
    std::size_t parameter;
  };

  TensorNorms(const OptimizerParts& parts, const Allocate& device_memory,
              const Allocate& host_memory);

  /// Collective, with the same shared parameters on every rank. It waits for `stream`.
  std::vector<double> measure(std::span<const Tensor> tensors, Stream stream) const;

 private:
  void add_own_squares(std::span<const Tensor> tensors, Stream stream) const;
  void add_up(std::span<const Tensor> tensors, ExactSum* totals) const;

  const OptimizerParts& parts_;
  Buffer device_memory_;  // A total for each tensor, and then the squares of blocks.
  Buffer host_memory_;
  std::int64_t batch_elements_ = TileAccess{}.most_elements;
  Buffer decoded_;  // A batch of masters.
};

}  // namespace zerort
