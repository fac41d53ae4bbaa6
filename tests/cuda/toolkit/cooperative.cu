// One launch plays all the ranks. Separate launches that spin on each other can deadlock on one
// GPU, while a cooperative one has all its thread blocks resident at once.
#include "comm/cuda/team.cuh"
#include "tests/cuda/peer_rounds.hpp"
#include "tests/cuda/toolkit/cooperative.hpp"

namespace zerort::test {
namespace {

using gpu::Shot;

__global__ void __launch_bounds__(gpu::kTeamWarps* gpu::kLanes, 1) play_ranks(const Shot* shots) {
  const gpu::CudaTeam team{static_cast<int>(blockIdx.x)};
  shots[blockIdx.y].send(team);
  shots[blockIdx.y].receive(team);
}

void play_round(CudaDevice& device, const std::vector<Shot>& shots) {
  const auto bytes = static_cast<std::int64_t>(shots.size() * sizeof(Shot));
  const Buffer copy = device.allocate(bytes);
  void* address = copy.data();
  device.copy(address, shots.data(), bytes, {});
  void* arguments[] = {&address};
  check_cuda(cudaLaunchCooperativeKernel(play_ranks, dim3(shots[0].teams(), shots.size()),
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

  std::vector<std::vector<Shot>> rounds(PeerRounds::kAllReduces);
  for (int rank = 0; rank < PeerRounds::kRanks; ++rank) {
    PeerRounds::run(memory.data(), rank, device.alarm().word(),
                    [&](const Shot& shot) { rounds[shot.peers.round - 1].push_back(shot); });
  }
  for (const std::vector<Shot>& shots : rounds) play_round(device, shots);
  device.copy(image.data(), memory.data(), std::ssize(image), {});
  device.synchronize({});
  return PeerRounds::right(image);
}

}  // namespace zerort::test
