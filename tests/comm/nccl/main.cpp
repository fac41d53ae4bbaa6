// Joins a job through world_from_nccl(), with stand-ins for NCCL and CUDA, and prints each rank's
// host and the sum of the ranks. A first world carries what NCCL would.
#include <cuda_runtime_api.h>
#include <fmt/core.h>
#include <nccl.h>

#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>

#include "comm/world/world_state.hpp"

/// A non-blocking communicator. Its all-gather runs only once the stream is asked twice.
struct ncclComm {
  zerort::World carrier;
};

// In the header's namespace, and objects rather than functions, so that they hide the real ones.
namespace zerort {
namespace {

std::function<void()> queued_gather;
int queries = 0;

const auto ncclCommUserRank = [](ncclComm_t comm, int* rank) {
  *rank = comm->carrier.rank();
  return ncclSuccess;
};
const auto ncclCommCount = [](ncclComm_t comm, int* size) {
  *size = comm->carrier.size();
  return ncclSuccess;
};
const auto ncclCommCuDevice = [](ncclComm_t, int*) { return ncclSuccess; };
const auto ncclCommGetAsyncError = [](ncclComm_t, ncclResult_t* state) {
  return *state = ncclSuccess;
};
const auto ncclGetErrorString = [](ncclResult_t) { return "NCCL failed"; };
const auto ncclAllGather = [](void* mine, void* all, std::size_t count, ncclDataType_t,
                              ncclComm_t comm, cudaStream_t) {
  const auto bytes = static_cast<std::int64_t>(count);
  queued_gather = [=] {
    comm->carrier.all_gather(View(mine, DType::u8, {bytes}),
                             View(all, DType::u8, {bytes * comm->carrier.size()}));
  };
  return ncclInProgress;
};

const auto cudaStreamQuery = [](cudaStream_t) {
  if (++queries % 2 == 1) return cudaErrorNotReady;
  std::exchange(queued_gather, nullptr)();
  return cudaSuccess;
};
const auto cudaMalloc = [](void** memory, std::size_t bytes) {
  *memory = std::calloc(bytes, 1);
  return cudaSuccess;
};
const auto cudaFree = [](void* memory) {
  std::free(memory);
  return cudaSuccess;
};
const auto cudaMemcpyAsync = [](void* to, const void* from, std::size_t bytes, auto...) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
};
const auto cudaGetErrorString = [](cudaError_t) { return "CUDA failed"; };
const auto cudaSetDevice = [](int) { return cudaSuccess; };
const auto cudaStreamCreateWithFlags = [](cudaStream_t*, unsigned) { return cudaSuccess; };
const auto cudaStreamSynchronize = [](cudaStream_t) { return cudaSuccess; };
const auto cudaStreamDestroy = [](cudaStream_t) { return cudaSuccess; };

}  // namespace
}  // namespace zerort

#include "zerort/nccl.hpp"

int main() try {
  ncclComm communicator{zerort::World::from_environment()};
  const zerort::World world = zerort::world_from_nccl(&communicator);
  std::int32_t sum[] = {world.rank()};
  world.all_reduce(sum);
  if (world.rank() != 0) return 0;
  for (int rank = 0; rank < world.size(); ++rank) {
    fmt::print("{} ", zerort::WorldState::of(world).transport->host_of(rank));
  }
  fmt::print("sum to {}", sum[0]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
