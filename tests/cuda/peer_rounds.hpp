// Rounds of all-reduces for several ranks in one address space, with no host between the rounds.
#pragma once

#include <cstring>
#include <vector>

#include "comm/cuda/peer_kernels.hpp"

namespace zerort::test {

/// Each all-reduce multiplies whole numbers by the number of ranks, so any stale or torn read shows
/// in the end. Their sizes change the number of teams.
class PeerRounds {
 public:
  static constexpr std::int64_t kElements = 2 * gpu::kTeamWarps * kBlock + 77;
  static constexpr int kRanks = 3;
  static constexpr int kAllReduces = 36;
  static constexpr std::int64_t kTensorBytes = round_up(4 * kElements, kAlignment);
  static constexpr std::int64_t kRankBytes =
      gpu::Peers::window_bytes(kTensorBytes, kRanks) + kTensorBytes;

  /// What the memory must hold at the start.
  static std::vector<std::byte> initial() {
    std::vector<std::byte> memory(kRanks * kRankBytes);
    for (int rank = 0; rank < kRanks; ++rank) {
      const std::vector<std::uint32_t> values = values_of(rank);
      std::memcpy(tensor(memory.data(), rank), values.data(), 4 * kElements);
    }
    return memory;
  }

  /// Calls `launch(shot)` for each of a rank's rounds.
  template <class Launch>
  static void run(std::byte* memory, int rank, std::uint32_t* alarm, const Launch& launch) {
    gpu::Peers peers{{}, kTensorBytes, rank, kRanks, 0, alarm, 60'000'000'000};
    for (int each = 0; each < kRanks; ++each) peers.windows[each] = memory + each * kRankBytes;
    void* values = tensor(memory, rank);
    for (int turn = 0; turn < kAllReduces; ++turn) {
      ++peers.round;
      gpu::Shot shot{{}, peers};
      shot.batch.add({{kEveryone, DType::i32, count_of(turn), values, {values, DType::i32}}, 0});
      launch(shot);
    }
  }

  static bool right(std::vector<std::byte> memory) {
    std::vector<std::uint32_t> expected(kElements);
    for (std::int64_t i = 0; i < kElements; ++i) {
      expected[i] = kRanks * i + kRanks * (kRanks - 1) / 2;
      for (int turn = 1; turn < kAllReduces; ++turn) expected[i] *= i < count_of(turn) ? kRanks : 1;
    }
    for (int rank = 0; rank < kRanks; ++rank) {
      if (std::memcmp(tensor(memory.data(), rank), expected.data(), 4 * kElements) != 0) {
        return false;
      }
    }
    return true;
  }

 private:
  static std::int64_t count_of(int turn) { return turn % 3 == 2 ? 100 * turn : kElements; }
  static std::byte* tensor(std::byte* memory, int rank) {
    return memory + (rank + 1) * kRankBytes - kTensorBytes;
  }
  static std::vector<std::uint32_t> values_of(int rank) {
    std::vector<std::uint32_t> values(kElements);
    for (std::int64_t i = 0; i < kElements; ++i) values[i] = i + rank;
    return values;
  }
};

}  // namespace zerort::test
