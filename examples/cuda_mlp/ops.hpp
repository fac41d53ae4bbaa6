// The model's arithmetic, in plain CUDA and cuBLAS. It knows nothing of the engine.
#pragma once

#include <cublas_v2.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <zerort/numbers.hpp>

namespace mlp {

using Number = zerort::BFloat16;

/// Queues work on a stream of its own. Activations are [rows, width] and weights [width, width],
/// both row-major.
class Ops {
 public:
  Ops(int rows, int width);

  cudaStream_t stream() const { return stream_.get(); }
  std::shared_ptr<Number> new_activations() const;

  /// Inputs that depend only on the micro-batch's number.
  void draw_inputs(std::int64_t micro_batch, Number* x) const;
  /// y = x w
  void linear(const Number* x, const Number* w, Number* y) const;
  /// dw = x' dy
  void weight_gradient(const Number* x, const Number* dy, Number* dw) const;
  /// dx = dy w'
  void input_gradient(const Number* dy, const Number* w, Number* dx) const;
  /// Zeroes `values` where `gate` is not positive: ReLU, and its gradient.
  void keep_where_positive(const Number* gate, Number* values) const;
  /// The gradient of the mean squared error of `y`, as a guess at a fixed function of `x`.
  void loss_gradient(const Number* x, const Number* y, Number* dy) const;
  /// The sum of those errors since the last call. It waits for the stream.
  float take_loss() const;

 private:
  void multiply(cublasOperation_t on_a, cublasOperation_t on_b, int m, int n, int k,
                const Number* a, const Number* b, Number* c) const;
  std::int64_t elements() const { return std::int64_t{rows_} * width_; }
  unsigned blocks() const;

  int rows_;
  int width_;
  std::shared_ptr<CUstream_st> stream_;
  std::shared_ptr<cublasContext> cublas_;
  std::shared_ptr<float> loss_;
};

}  // namespace mlp
