#pragma once

#include <cstdint>

#include "zerort/view.hpp"

namespace zerort {

/// `result = scale * left * right + keep * result`, on row-major FP32 matrices. The result overlaps
/// neither factor, and is not read if `keep` is 0.
struct Product {
  /// Which factor is stored as its transpose.
  enum class Transposed : std::uint8_t { neither, left, right };

  const float* left;
  const float* right;
  Transposed transposed;
  float* result;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;
  float scale = 1;
  float keep = 0;
  /// The result is known to be symmetric, so half of it may be copied from the other half.
  bool symmetric = false;
};

/// All that Muon needs of a device's linear algebra.
class MatrixKernels {
 public:
  virtual ~MatrixKernels() = default;

  virtual void multiply(const Product& product, Stream stream) = 0;
};

}  // namespace zerort
