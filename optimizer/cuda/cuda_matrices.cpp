#include "optimizer/cuda/gpu_updates.hpp"

#include <cublas_v2.h>
#include <dlfcn.h>

#include <string>

#include "base/fail.hpp"
#include "device/cuda/cuda_device.hpp"

namespace zerort {
namespace {

void* load_cublas() {
  const std::string name = fmt::format("libcublas.so.{}", CUBLAS_VER_MAJOR);
  // The name alone finds a copy that the program has loaded already.
  for (const char* path : {name.c_str(), ZERORT_CUBLAS_AT_BUILD}) {
    if (void* library = dlopen(path, RTLD_NOW)) return library;
  }
  fail<Error>("Muon on a GPU needs cuBLAS, and there is no {} on the library path ({})", name,
              dlerror());
}

/// On tensor cores, which round the factors to TF32's 11 bits and add in FP32. Other Muons iterate
/// in BF16, which has 8.
class CublasKernels final : public MatrixKernels {
 public:
  explicit CublasKernels(int gpu) : gpu_(gpu) {
    const CurrentGpu current(gpu_);
    check(find<decltype(cublasCreate_v2)>("cublasCreate_v2")(&handle_));
    check(find<decltype(cublasSetMathMode)>("cublasSetMathMode")(handle_,
                                                                 CUBLAS_TF32_TENSOR_OP_MATH));
  }
  ~CublasKernels() override {
    const CurrentGpu current(gpu_);
    destroy_(handle_);
  }

  // cuBLAS is column-major, so it is asked for the transpose: right' left'.
  void multiply(const Product& product, Stream stream) override {
    const bool left = product.transposed == Product::Transposed::left;
    const bool right = product.transposed == Product::Transposed::right;
    const CurrentGpu current(gpu_);
    check(set_stream_(handle_, cuda_stream(stream)));
    check(gemm_(handle_, right ? CUBLAS_OP_T : CUBLAS_OP_N, left ? CUBLAS_OP_T : CUBLAS_OP_N,
                product.columns, product.rows, product.depth, &product.scale, product.right,
                right ? product.depth : product.columns, product.left,
                left ? product.rows : product.depth, &product.keep, product.result,
                product.columns));
  }

 private:
  template <class Function>
  Function* find(const char* name) const {
    void* function = dlsym(library_, name);
    if (function == nullptr) fail<Error>("Muon on a GPU needs cuBLAS: {}", dlerror());
    return reinterpret_cast<Function*>(function);
  }
  void check(cublasStatus_t status) const {
    if (status != CUBLAS_STATUS_SUCCESS) fail<Error>("cuBLAS failed: {}", describe_(status));
  }

  int gpu_;
  void* library_ = load_cublas();
  decltype(&cublasGetStatusString) describe_ =
      find<decltype(cublasGetStatusString)>("cublasGetStatusString");
  decltype(&cublasDestroy_v2) destroy_ = find<decltype(cublasDestroy_v2)>("cublasDestroy_v2");
  decltype(&cublasSetStream_v2) set_stream_ =
      find<decltype(cublasSetStream_v2)>("cublasSetStream_v2");
  decltype(&cublasSgemm_v2_64) gemm_ = find<decltype(cublasSgemm_v2_64)>("cublasSgemm_v2_64");
  cublasHandle_t handle_ = nullptr;
};

}  // namespace

std::unique_ptr<MatrixKernels> open_cublas(int gpu) { return std::make_unique<CublasKernels>(gpu); }

}  // namespace zerort
