// One launch plays all the ranks. Separate launches that spin on each other can deadlock on one
// GPU, while a cooperative one has all its thread blocks resident at once.
#include <variant>

#include "comm/cuda/team.cuh"
#include "tests/cuda/peer_rounds.hpp"
#include "tests/cuda/toolkit/cooperative.hpp"

namespace zerort::test {
namespace {

using ReduceShot = gpu::Shot<gpu::ReduceSlice>;
using GatherShot = gpu::Shot<gpu::GatherSlice>;

template <class Shot>
__global__ void __launch_bounds__(gpu::kTeamWarps* gpu::kLanes, 1) play_ranks(const Shot* shots) {
  const gpu::CudaTeam team{static_cast<int>(blockIdx.x)};
  shots[blockIdx.y].send(team);
  shots[blockIdx.y].receive(team);
}

template <class Shot>
void play_round(CudaDevice& device, const std::vector<Shot>& shots) {
  const auto bytes = static_cast<std::int64_t>(shots.size() * sizeof(Shot));
  const Buffer copy = device.allocate(bytes);
  void* address = copy.data();
  device.copy(address, shots.data(), bytes, {});
  void* arguments[] = {&address};
  check_cuda(cudaLaunchCooperativeKernel(play_ranks<Shot>, dim3(shots[0].teams(), shots.size()),
                                         dim3(gpu::kTeamWarps * gpu::kLanes), arguments),
             "cudaLaunchCooperativeKernel");
  device.synchronize({});
}

}  // namespace

bool peer_rounds_are_right_on_one_gpu() {
  CudaDevice device(choose_gpu(0));
  std::vector<std::byte> image = PeerRounds::initial();
  const Buffer memory = device.allocate(std::ssize(image));
  device.copy(memory.data(), image.data(), std::ssize(image), {});

  std::vector<std::variant<std::vector<ReduceShot>, std::vector<GatherShot>>> rounds;
  for (int rank = 0; rank < PeerRounds::kRanks; ++rank) {
    PeerRounds::run(memory.data(), rank, device.alarm().word(), [&]<class Shot>(const Shot& shot) {
      if (rank == 0) rounds.emplace_back(std::vector<Shot>());
      std::get<std::vector<Shot>>(rounds[shot.peers.round - 1]).push_back(shot);
    });
  }
  for (const auto& round : rounds) {
    std::visit([&](const auto& shots) { play_round(device, shots); }, round);
  }
  device.copy(image.data(), memory.data(), std::ssize(image), {});
  device.synchronize({});
  return PeerRounds::right(image);
}

}  // namespace zerort::test
