// The algorithms between hosts, over a network that is not MPI.
#include <algorithm>

#include "comm/world/world_state.hpp"
#include "tests/support/check.hpp"
#include "tests/support/simulated_hosts.hpp"

namespace zerort::test {

TEST_CASE("collectives and their errors need only a network's sends and receives") {
  std::vector<std::vector<float>> sums(3);
  std::vector<float> native(3);
  std::vector<std::string> errors(3);
  run_on_hosts({0, 0, 1}, [&](World& world, const MessagesSent&) {
    const std::shared_ptr<Transport> transport = WorldState::of(world).transport;
    const int rank = transport->rank();
    sums[rank].assign(300'000, static_cast<float>(1 << rank));
    transport->all_reduce("a sum", sums[rank].data(), DType::f32, std::ssize(sums[rank]));
    float terms[] = {1, 2, 3};
    transport->sum_natively("a native sum", {terms, &native[rank], DType::f32, 1});
    errors[rank] = error_of([&] { transport->barrier(rank == 2 ? "that" : "this"); });
  });
  CHECK(native == std::vector<float>{3, 6, 9});
  for (int rank = 0; rank < 3; ++rank) {
    CHECK(std::ranges::count(sums[rank], 7.0F) == 300'000);
    CHECK_HAS(errors[rank], "rank 0 is in this, and rank 2 is in that");
  }
}

TEST_CASE("a piece with one receiver crosses the network to that rank's host alone") {
  constexpr std::int64_t kCount = 200'000;
  std::vector<std::vector<float>> received(5);
  std::vector<std::int64_t> sent(5);
  run_on_hosts({0, 0, 1, 1, 2}, [&](World& world, const MessagesSent&) {
    const int rank = world.rank();
    const std::vector<float> own(kCount, static_cast<float>(rank));
    received[rank].assign(2 * kCount, -1);
    std::vector<GatherPiece> pieces;
    for (int owner = 0; owner < 5; ++owner) {
      for (const int ahead : {1, 2}) {
        const int receiver = (owner + ahead) % 5;
        void* to = receiver == rank ? &received[rank][(ahead - 1) * kCount] : nullptr;
        pieces.push_back({owner, DType::f32, kCount, to, own.data(), DType::f32, receiver});
      }
    }
    sent[rank] = -world.network_bytes();
    WorldState::of(world).transport->all_gather("a gather", pieces);
    sent[rank] += world.network_bytes();
  });
  for (int rank = 0; rank < 5; ++rank) {
    std::vector<float> expected(kCount, static_cast<float>((rank + 4) % 5));
    expected.resize(2 * kCount, static_cast<float>((rank + 3) % 5));
    CHECK(received[rank] == expected);
    CHECK(sent[rank] == 4 * kCount * (rank == 0 || rank == 2 ? 1 : 2));
  }
}

}  // namespace zerort::test
