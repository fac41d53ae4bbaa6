#include <stdexcept>
#include <string>

#include "ops.hpp"

namespace mlp {
namespace {

constexpr int kThreads = 256;

void check(cudaError_t result) {
  if (result == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(result));
}

void check(cublasStatus_t result) {
  if (result == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("cuBLAS: ") + cublasGetStatusString(result));
}

template <class T>
std::shared_ptr<T> allocate(std::int64_t count) {
  T* data = nullptr;
  check(cudaMalloc(&data, count * sizeof(T)));
  return {data, cudaFree};
}

__device__ std::int64_t element() { return std::int64_t{blockIdx.x} * kThreads + threadIdx.x; }

/// Uniform in [-1, 1), from a hash of the element's place in the whole run.
__global__ void draw(std::int64_t first, std::int64_t count, Number* x) {
  const std::int64_t i = element();
  if (i >= count) return;
  std::uint64_t bits = first + i + 1;
  for (int round = 0; round < 3; ++round) bits = (bits ^ (bits >> 29)) * 0x9E3779B97F4A7C15;
  x[i] = Number(static_cast<float>(bits >> 40) * 0x1p-23F - 1);
}

__global__ void mask(const Number* gate, std::int64_t count, Number* values) {
  const std::int64_t i = element();
  if (i < count && static_cast<float>(gate[i]) <= 0) values[i] = Number(0.0F);
}

__global__ void squared_error(const Number* x, const Number* y, std::int64_t count, Number* dy,
                              float* loss) {
  const std::int64_t i = element();
  float share = 0;
  if (i < count) {
    const float error = static_cast<float>(y[i]) - fabsf(static_cast<float>(x[i]));
    dy[i] = Number(2 * error / count);
    share = error * error / count;
  }
  for (int lanes = 16; lanes > 0; lanes /= 2) share += __shfl_xor_sync(0xFFFFFFFF, share, lanes);
  if (threadIdx.x % 32 == 0) atomicAdd(loss, share);
}

}  // namespace

Ops::Ops(int rows, int width) : rows_(rows), width_(width), loss_(allocate<float>(1)) {
  cudaStream_t created = nullptr;
  check(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking));
  stream_.reset(created, cudaStreamDestroy);
  cublasHandle_t handle = nullptr;
  check(cublasCreate(&handle));
  cublas_.reset(handle, cublasDestroy);
  check(cublasSetStream(handle, stream()));
  check(cudaMemsetAsync(loss_.get(), 0, sizeof(float), stream()));
}

std::shared_ptr<Number> Ops::new_activations() const { return allocate<Number>(elements()); }

void Ops::draw_inputs(std::int64_t micro_batch, Number* x) const {
  draw<<<blocks(), kThreads, 0, stream()>>>(micro_batch * elements(), elements(), x);
  check(cudaGetLastError());
}

void Ops::linear(const Number* x, const Number* w, Number* y) const {
  multiply(CUBLAS_OP_N, CUBLAS_OP_N, rows_, width_, width_, x, w, y);
}

void Ops::weight_gradient(const Number* x, const Number* dy, Number* dw) const {
  multiply(CUBLAS_OP_T, CUBLAS_OP_N, width_, width_, rows_, x, dy, dw);
}

void Ops::input_gradient(const Number* dy, const Number* w, Number* dx) const {
  multiply(CUBLAS_OP_N, CUBLAS_OP_T, rows_, width_, width_, dy, w, dx);
}

void Ops::keep_where_positive(const Number* gate, Number* values) const {
  mask<<<blocks(), kThreads, 0, stream()>>>(gate, elements(), values);
  check(cudaGetLastError());
}

void Ops::loss_gradient(const Number* x, const Number* y, Number* dy) const {
  squared_error<<<blocks(), kThreads, 0, stream()>>>(x, y, elements(), dy, loss_.get());
  check(cudaGetLastError());
}

float Ops::take_loss() const {
  float loss = 0;
  check(cudaMemcpyAsync(&loss, loss_.get(), sizeof loss, cudaMemcpyDeviceToHost, stream()));
  check(cudaMemsetAsync(loss_.get(), 0, sizeof loss, stream()));
  check(cudaStreamSynchronize(stream()));
  return loss;
}

// cuBLAS is column-major, so it is asked for c' = b' a'. Every matrix here has rows of `width_`.
void Ops::multiply(cublasOperation_t on_a, cublasOperation_t on_b, int m, int n, int k,
                   const Number* a, const Number* b, Number* c) const {
  const float one = 1;
  const float zero = 0;
  check(cublasGemmEx(cublas_.get(), on_b, on_a, n, m, k, &one, b, CUDA_R_16BF, width_, a,
                     CUDA_R_16BF, width_, &zero, c, CUDA_R_16BF, width_, CUBLAS_COMPUTE_32F,
                     CUBLAS_GEMM_DEFAULT));
}

unsigned Ops::blocks() const { return (elements() + kThreads - 1) / kThreads; }

}  // namespace mlp
