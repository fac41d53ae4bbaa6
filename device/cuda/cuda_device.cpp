#include "device/cuda/cuda_device.hpp"

#include <dlfcn.h>

// A small toolkit lacks NVTX, which only names things in profiles.
#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#include <nvtx3/nvToolsExtCudaRt.h>
#define ZERORT_NVTX(call) call
#else
#define ZERORT_NVTX(call)
#endif

#include <algorithm>
#include <string>

#include "base/fail.hpp"
#include "base/log.hpp"

namespace zerort {
namespace {

/// The runtime cannot tell a thread that has chosen GPU 0 from one that has chosen none.
bool thread_has_gpu() {
  using GetContext = int (*)(void**);
  static const auto get_context = [] {
    void* driver = dlopen("libcuda.so.1", RTLD_NOW);
    return driver == nullptr ? nullptr
                             : reinterpret_cast<GetContext>(dlsym(driver, "cuCtxGetCurrent"));
  }();
  void* context = nullptr;
  return get_context != nullptr && get_context(&context) == 0 && context != nullptr;
}

std::string why_no_gpu(cudaError_t result) {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    return "this host has no NVIDIA driver";
  }
  if (result == cudaErrorInsufficientDriver) {
    return fmt::format("the driver serves CUDA {}.{}, and zerort was built with {}", driver / 1000,
                       driver % 1000 / 10, CUDART_VERSION / 1000);
  }
  if (result == cudaSuccess || result == cudaErrorNoDevice) {
    return "no GPU is visible (see CUDA_VISIBLE_DEVICES)";
  }
  return fmt::format("CUDA cannot start: {}", cudaGetErrorString(result));
}

Buffer allocate_pinned(int ordinal, std::int64_t bytes) {
  const CurrentGpu current(ordinal);
  void* data = nullptr;
  const cudaError_t result = cudaHostAlloc(&data, std::max<std::int64_t>(bytes, 256),
                                           cudaHostAllocPortable | cudaHostAllocMapped);
  if (result == cudaErrorMemoryAllocation) fail<MemoryError>("the host cannot pin that much more");
  check_cuda(result, "cudaHostAlloc");
  return {{data, [ordinal](void* memory) {
             const CurrentGpu owner(ordinal);
             cudaFreeHost(memory);
           }}};
}

}  // namespace

void check_cuda(cudaError_t result, const char* call) {
  if (result == cudaSuccess) return;
  fail<Error>("{} failed: {} ({})", call, cudaGetErrorString(result), cudaGetErrorName(result));
}

cudaStream_t cuda_stream(Stream stream) {
  if (stream.handle == cudaStreamPerThread) {
    fail(
        "the stream is cudaStreamPerThread, which is a different stream on each thread; pass one "
        "from cudaStreamCreate(), or the default stream");
  }
  return static_cast<cudaStream_t>(stream.handle);
}

// If CUDA fails here, it fails in the call that follows too, which reports it.
CurrentGpu::CurrentGpu(int ordinal) noexcept {
  // Going back to a GPU that the thread never had would start a context there.
  int current = -1;
  if (thread_has_gpu()) cudaGetDevice(&current);
  if (current != ordinal && cudaSetDevice(ordinal) == cudaSuccess) previous_ = current;
}

CurrentGpu::~CurrentGpu() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

int choose_gpu(int local_rank) {
  int visible = 0;
  if (const cudaError_t result = cudaGetDeviceCount(&visible);
      result != cudaSuccess || visible == 0) {
    fail("the device is cuda, but {}", why_no_gpu(result));
  }
  int ordinal = visible == 1 ? 0 : local_rank;
  if (thread_has_gpu()) check_cuda(cudaGetDevice(&ordinal), "cudaGetDevice");
  if (ordinal >= visible) {
    fail("this host runs at least {} ranks and has {} GPUs in sight; each rank needs its own",
         local_rank + 1, visible);
  }
  check_cuda(cudaSetDevice(ordinal), "cudaSetDevice");
  return ordinal;
}

/// An event may be recorded again while streams still wait for its last recording.
class CudaDevice::EventPool {
 public:
  ~EventPool() {
    for (cudaEvent_t event : free_) cudaEventDestroy(event);
  }

  cudaEvent_t take() {
    const std::lock_guard lock(mutex_);
    cudaEvent_t event = nullptr;
    if (free_.empty()) {
      free_.reserve(++created_);  // So that give() cannot throw.
      check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreate");
    } else {
      event = free_.back();
      free_.pop_back();
    }
    return event;
  }

  void give(cudaEvent_t event) {
    const std::lock_guard lock(mutex_);
    free_.push_back(event);
  }

 private:
  std::mutex mutex_;
  std::vector<cudaEvent_t> free_;
  std::size_t created_ = 0;
};

struct CudaDevice::PooledEvent final : EventState {
  explicit PooledEvent(std::shared_ptr<EventPool> from)
      : pool(std::move(from)), handle(pool->take()) {}
  ~PooledEvent() override { pool->give(handle); }

  static cudaEvent_t of(const Event& event) { return static_cast<PooledEvent&>(*event).handle; }

  std::shared_ptr<EventPool> pool;
  cudaEvent_t handle;
};

CudaDevice::CudaDevice(int ordinal)
    : Gpu(allocate_pinned(ordinal, sizeof(std::uint32_t))),
      ordinal_(ordinal),
      events_(std::make_shared<EventPool>()) {}

CudaDevice::~CudaDevice() {
  const CurrentGpu current(ordinal_);
  for (cudaStream_t stream : streams_) cudaStreamDestroy(stream);
}

void CudaDevice::check_address(const void* data) const {
  if (data == nullptr) fail("its address is null");
  const CurrentGpu current(ordinal_);
  cudaPointerAttributes attributes{};
  check_cuda(cudaPointerGetAttributes(&attributes, data), "cudaPointerGetAttributes");
  if (attributes.type == cudaMemoryTypeManaged) return;
  if (attributes.type != cudaMemoryTypeDevice) {
    fail("its address is in the host's memory; it must be on GPU {}", ordinal_);
  }
  if (attributes.device != ordinal_) {
    fail("its address is on GPU {}, and this rank runs on GPU {}", attributes.device, ordinal_);
  }
}

void CudaDevice::check_stream(Stream stream) const {
  const CurrentGpu current(ordinal_);
  auto capture = cudaStreamCaptureStatusNone;
  if (const cudaError_t result = cudaStreamIsCapturing(cuda_stream(stream), &capture)) {
    fail("the stream cannot be used: {}", cudaGetErrorString(result));
  }
  if (capture != cudaStreamCaptureStatusNone) {
    fail("the stream is being captured into a CUDA graph, which zerort's calls cannot be part of");
  }
}

std::int64_t CudaDevice::free_bytes() const {
  const CurrentGpu current(ordinal_);
  std::size_t free = 0;
  std::size_t total = 0;
  check_cuda(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  return static_cast<std::int64_t>(free);
}

Buffer CudaDevice::allocate(std::int64_t bytes) {
  const CurrentGpu current(ordinal_);
  void* data = nullptr;
  const cudaError_t result = cudaMalloc(&data, bytes);
  if (result == cudaErrorMemoryAllocation) {
    fail<MemoryError>("GPU {} has {} free", ordinal_, format_bytes(free_bytes()));
  }
  check_cuda(result, "cudaMalloc");
  return {{data, [ordinal = ordinal_](void* memory) {
             const CurrentGpu owner(ordinal);
             cudaFree(memory);
           }}};
}

Buffer CudaDevice::allocate_host(std::int64_t bytes) { return allocate_pinned(ordinal_, bytes); }

Stream CudaDevice::create_stream([[maybe_unused]] std::string_view name) {
  const CurrentGpu current(ordinal_);
  // Peers wait for these streams, so their few blocks go ahead of the caller's many.
  int lowest = 0;
  int highest = 0;
  check_cuda(cudaDeviceGetStreamPriorityRange(&lowest, &highest),
             "cudaDeviceGetStreamPriorityRange");
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest),
             "cudaStreamCreateWithPriority");
  ZERORT_NVTX(nvtxNameCudaStreamA(stream, fmt::format("zerort {}", name).c_str()));
  const std::lock_guard lock(mutex_);
  return {streams_.emplace_back(stream)};
}

Event CudaDevice::record(Stream stream) {
  const CurrentGpu current(ordinal_);
  const auto event = std::make_shared<PooledEvent>(events_);
  check_cuda(cudaEventRecord(event->handle, cuda_stream(stream)), "cudaEventRecord");
  return event;
}

void CudaDevice::wait(Stream stream, const Event& event) {
  if (!event) return;
  const CurrentGpu current(ordinal_);
  check_cuda(cudaStreamWaitEvent(cuda_stream(stream), PooledEvent::of(event), cudaEventWaitDefault),
             "cudaStreamWaitEvent");
}

bool CudaDevice::happened(const Event& event) {
  if (!event) return true;
  const CurrentGpu current(ordinal_);
  // In the usual mode, a query would spoil a graph that another thread is capturing.
  auto mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  const cudaError_t result = cudaEventQuery(PooledEvent::of(event));
  cudaThreadExchangeStreamCaptureMode(&mode);
  return result != cudaErrorNotReady;
}

// These two waits need no deadline of their own: a Watchdog ends any collective that is late.

void CudaDevice::synchronize(Stream stream) {
  const CurrentGpu current(ordinal_);
  const cudaError_t result = cudaStreamSynchronize(cuda_stream(stream));
  alarm().check();
  check_cuda(result, "work on the GPU");
}

void CudaDevice::shut_down() noexcept {
  // Some of our work is on the caller's streams, which may have been destroyed since.
  const CurrentGpu current(ordinal_);
  cudaDeviceSynchronize();
}

void CudaDevice::copy(void* to, const void* from, std::int64_t bytes, Stream stream) {
  if (bytes == 0) return;
  const CurrentGpu current(ordinal_);
  check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cuda_stream(stream)),
             "cudaMemcpyAsync");
}

void CudaDevice::zero(void* data, std::int64_t bytes, Stream stream) {
  if (bytes == 0) return;
  const CurrentGpu current(ordinal_);
  check_cuda(cudaMemsetAsync(data, 0, bytes, cuda_stream(stream)), "cudaMemsetAsync");
}

void CudaDevice::push_range([[maybe_unused]] const char* name) const {
  ZERORT_NVTX(nvtxRangePushA(name));
}
void CudaDevice::pop_range() const { ZERORT_NVTX(nvtxRangePop()); }

}  // namespace zerort
