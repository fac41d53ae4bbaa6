// The element-wise work of reducing and gathering, for any device.
#pragma once

#include <cstdint>
#include <vector>

#include "base/blocks.hpp"
#include "comm/kernels/exact_sum.hpp"
#include "zerort/view.hpp"

namespace zerort {

/// Where terms are added: `values = (replace ? +0 : values) + t0 + t1 + ...`, left to right.
/// Floats are added in FP32. `type` is f32, or else the terms' own, to which the result is rounded.
struct Sum {
  /// May be one of the terms. May be null when only `squares` is wanted.
  void* values = nullptr;
  DType type = DType::f32;
  bool replace = true;
  /// If set, gets the fold_sum() of the FP32 result's squares in FP64, for each block. A short last
  /// block is padded with zeros.
  double* squares = nullptr;

  /// The same from `elements` on, which is a block's start.
  Sum from(std::int64_t elements) const {
    return {advance(values, type, elements), type, replace,
            squares == nullptr ? nullptr : squares + elements / kBlock};
  }
};

struct AccumulateTask {
  const void* source;  ///< Null is zeros.
  DType type;
  std::int64_t count;
  Sum sum;
};

/// `to = from * scale`, among f32, bf16 and f16. Between equal types with no scale it is a copy, of
/// any type, and a null `from` is zeros. `to` may be `from`.
struct ConvertTask {
  const void* from;
  DType from_type;
  void* to;
  DType to_type;
  std::int64_t count;
  float scale = 1;
};

/// Every address is the device's. The tasks of one call do not overlap, and run in any order.
class Kernels {
 public:
  virtual ~Kernels() = default;

  virtual void accumulate(std::vector<AccumulateTask> tasks, Stream stream) = 0;
  virtual void convert(std::vector<ConvertTask> tasks, Stream stream) = 0;
  virtual void add_exactly(const double* terms, std::int64_t count, ExactSum* sum,
                           Stream stream) = 0;
};

}  // namespace zerort
