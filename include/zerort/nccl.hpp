// For programs that have made an NCCL communicator. This calls the program's own NCCL and CUDA.
#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <algorithm>
#include <chrono>
#include <string>
#include <thread>

#include "zerort/world.hpp"

namespace zerort {

/// Collective. The ranks of `communicator`, which may be blocking or not, as World::from_callback()
/// joins them, on any hosts. Its GPU becomes the calling thread's, and so that of the engines
/// which it starts.
///
/// It is used only before this returns, and stays the caller's. zerort makes communicators of its
/// own, since it must be free to abort them and to order their collectives.
inline World world_from_nccl(ncclComm_t communicator,
                             std::chrono::duration<double> timeout = std::chrono::minutes(10)) {
  const auto check_cuda = [](cudaError_t result) {
    if (result == cudaSuccess) return;
    throw Error(std::string("world_from_nccl(): ") + cudaGetErrorString(result));
  };
  const std::chrono::microseconds nap(50);
  // Until NCCL has finished the call that gave `result`, and then until `done()`.
  const auto await = [&](ncclResult_t result, const auto& done) {
    while (result == ncclInProgress || (result == ncclSuccess && !done())) {
      if (timeout.count() < 0) {
        throw CommunicationError("world_from_nccl(): not every rank came in time");
      }
      const auto before = std::chrono::steady_clock::now();
      std::this_thread::sleep_for(nap);
      // A much longer nap was a suspension, which is no peer's fault.
      timeout -= std::min<decltype(timeout)>(std::chrono::steady_clock::now() - before, 2000 * nap);
      const ncclResult_t asked = ncclCommGetAsyncError(communicator, &result);
      if (asked != ncclSuccess) result = asked;
    }
    if (result == ncclSuccess) return;
    throw CommunicationError(std::string("world_from_nccl(): ") + ncclGetErrorString(result));
  };
  const auto check = [&](ncclResult_t result) { await(result, [] { return true; }); };

  if (communicator == nullptr) throw InputError("world_from_nccl() was given no communicator");
  check(ncclInProgress);  // A non-blocking one may still be starting.
  int rank = 0;
  int size = 0;
  int gpu = 0;
  check(ncclCommUserRank(communicator, &rank));
  check(ncclCommCount(communicator, &size));
  check(ncclCommCuDevice(communicator, &gpu));
  check_cuda(cudaSetDevice(gpu));

  return World::from_callback(
      rank, size, [&](std::span<const std::byte> mine, std::span<std::byte> all) {
        if (all.empty()) return;
        // If NCCL fails these two are not freed, since it may still be using them.
        void* gathered = nullptr;
        check_cuda(cudaMalloc(&gathered, all.size()));
        // Not cudaStreamPerThread: a non-blocking communicator may launch from another thread.
        cudaStream_t stream = nullptr;
        check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        void* own = static_cast<std::byte*>(gathered) + rank * mine.size();
        check_cuda(cudaMemcpyAsync(own, mine.data(), mine.size(), cudaMemcpyHostToDevice, stream));
        await(ncclAllGather(own, gathered, mine.size(), ncclUint8, communicator, stream),
              [&] { return cudaStreamQuery(stream) != cudaErrorNotReady; });
        check_cuda(
            cudaMemcpyAsync(all.data(), gathered, all.size(), cudaMemcpyDeviceToHost, stream));
        check_cuda(cudaStreamSynchronize(stream));
        check_cuda(cudaStreamDestroy(stream));
        check_cuda(cudaFree(gathered));
      });
}

}  // namespace zerort
