// The flag protocol with a real thread for every team, where ThreadSanitizer can judge it.
#include <thread>

#include "tests/cuda/peer_rounds.hpp"
#include "tests/support/check.hpp"
#include "tests/support/host_warp.hpp"

namespace zerort::test {

TEST_CASE("flags alone order the rounds of ranks that run freely") {
  std::vector<std::byte> memory = PeerRounds::initial();
  std::uint32_t alarm = 0;
  const auto launch = [](const auto& shot) {
    std::vector<std::jthread> teams;
    teams.reserve(shot.teams());
    for (int team = 0; team < shot.teams(); ++team) {
      teams.emplace_back([&, team] {
        shot.send(HostTeam{team});
        // A slow reader, whose inbox its peers would overwrite if they could.
        if ((shot.peers.round + team + shot.peers.rank) % 4 == 0) {
          std::this_thread::sleep_for(std::chrono::milliseconds(2));
        }
        shot.receive(HostTeam{team});
      });
    }
  };
  {
    std::vector<std::jthread> ranks;
    ranks.reserve(PeerRounds::kRanks);
    for (int rank = 0; rank < PeerRounds::kRanks; ++rank) {
      ranks.emplace_back([&, rank] { PeerRounds::run(memory.data(), rank, &alarm, launch); });
    }
  }
  CHECK(alarm == 0);
  CHECK(PeerRounds::right(memory));
}

TEST_CASE("a kernel whose peers never come raises the alarm and adds nothing") {
  std::vector<std::byte> memory = PeerRounds::initial();
  std::uint32_t alarm = 0;
  PeerRounds::run(memory.data(), 0, &alarm, [](auto shot) {
    // Only the first gives up by itself. The others would wait a minute, but for the alarm.
    if (shot.peers.round == 1) shot.peers.patience_nanoseconds = 1'000'000;
    for (int team = 0; team < shot.teams(); ++team) shot.receive(HostTeam{team});
  });
  CHECK(alarm == 1);
  CHECK((memory == PeerRounds::initial()));
}

}  // namespace zerort::test
