#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <mutex>
#include <vector>

#include "device/cuda/gpu.hpp"

namespace zerort {

/// Throws Error, naming the call, unless it succeeded.
void check_cuda(cudaError_t result, const char* call);

/// Throws InputError for cudaStreamPerThread. A handle is kept for later calls, which may come from
/// another thread, and NCCL launches from a thread of its own: there it would name another stream.
cudaStream_t cuda_stream(Stream stream);

/// Makes a GPU the calling thread's own while it lives. Hooks come from any thread.
class CurrentGpu {
 public:
  explicit CurrentGpu(int ordinal) noexcept;
  ~CurrentGpu();
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;

 private:
  int previous_ = -1;
};

/// The GPU that the calling thread has chosen or used. Otherwise the local rank's own, or the only
/// one in sight, which becomes the thread's. Throws InputError if there is none.
int choose_gpu(int local_rank);

class CudaDevice final : public Gpu {
 public:
  explicit CudaDevice(int ordinal);
  ~CudaDevice() override;

  int ordinal() const { return ordinal_; }

  void check_address(const void* data) const override;
  void check_stream(Stream stream) const override;
  std::int64_t free_bytes() const override;
  Buffer allocate(std::int64_t bytes) override;
  Buffer allocate_host(std::int64_t bytes) override;

  Stream create_stream(std::string_view name) override;
  Event record(Stream stream) override;
  void wait(Stream stream, const Event& event) override;
  bool happened(const Event& event) override;
  void synchronize(Stream stream) override;
  void shut_down() noexcept override;

  void copy(void* to, const void* from, std::int64_t bytes, Stream stream) override;
  void zero(void* data, std::int64_t bytes, Stream stream) override;

 private:
  class EventPool;
  struct PooledEvent;

  void push_range(const char* name) const override;
  void pop_range() const override;

  int ordinal_;
  std::shared_ptr<EventPool> events_;
  std::mutex mutex_;
  std::vector<cudaStream_t> streams_;
};

}  // namespace zerort
