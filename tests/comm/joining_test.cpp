// How a job comes together, and how it ends when a rank does.
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "comm/transports/shm/segment.hpp"
#include "tests/comm/jobs.hpp"
#include "zerort/world.hpp"

namespace zerort::test {
namespace {

Words ranks_doing(const std::string& part, const std::string& join = "environment") {
  return {ZERORT_COMM_RANKS, join, part};
}

}  // namespace

TEST_CASE("a launched rank's error ends the others, who quote it") {
  CHECK_HAS(check_fails(launched(3, ranks_doing("throw"))),
            "rank 2 left while others waited for it in a barrier; rank 2's last error was: the "
            "data ran out");
}

TEST_CASE("a killed rank ends the others") {
  CHECK_HAS(check_fails(launched(3, ranks_doing("kill"))), "rank 2 died");
}

TEST_CASE("ranks that cannot be reached are an error, not a job of one") {
  CHECK_HAS(check_fails({"env", "WORLD_SIZE=4", ZERORT_COMM_RANKS, "environment", "hosts"}),
            "WORLD_SIZE is 4, but RANK is not set");
  CHECK_HAS(
      check_fails({"env", "WORLD_SIZE=4", "RANK=1", ZERORT_COMM_RANKS, "environment", "hosts"}),
      "MASTER_ADDR does not say where they meet");
  CHECK_HAS(
      check_fails({"env", "WORLD_SIZE=4", "RANK=4", ZERORT_COMM_RANKS, "environment", "hosts"}),
      "RANK is 4, but WORLD_SIZE is 4");
  CHECK_HAS(check_fails({"env", "PMI_SIZE=two", ZERORT_COMM_RANKS, "environment", "hosts"}),
            "PMI_SIZE=two");
}

TEST_CASE("RANK and MASTER_ADDR with no WORLD_SIZE are a job of one, with a warning") {
  const Finished found = run_to_end(
      {"env", "RANK=1", "MASTER_ADDR=127.0.0.1", ZERORT_COMM_RANKS, "environment", "hosts"});
  CHECK(found.code == 0);
  CHECK(found.out == "0.0 ");
  CHECK_HAS(found.err, "but WORLD_SIZE is not");
}

TEST_CASE("a world's memory serves its collectives, and outlives it") {
  constexpr std::int64_t kCount = 300'001;
  std::shared_ptr<void> memories[3];
  World::run_threads(3, [&](World& world) {
    std::shared_ptr<void>& memory = memories[world.rank()];
    memory = world.allocate(kCount * sizeof(float));
    const View values(memory.get(), DType::f32, {kCount});
    std::ranges::fill(values.as<float>(), static_cast<float>(1 << world.rank()));
    world.all_reduce(values);
  });
  for (const std::shared_ptr<void>& memory : memories) {
    CHECK(reinterpret_cast<std::uintptr_t>(memory.get()) % 256 == 0);
    const std::span sums(static_cast<const float*>(memory.get()), kCount);
    CHECK(std::ranges::count(sums, 7.0F) == kCount);
  }
  CHECK_HAS(error_of<MemoryError>(
                [] { World::run_threads(1, [](World& world) { world.allocate(SIZE_MAX); }); }),
            "cannot allocate 18446744073709551615 bytes");
}

TEST_CASE("a rank that is alone on its host has as much shared memory as any") {
  const std::int64_t host_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const int members : {1, 2}) CHECK_NOTHROW(Segment::create(members)->extend(host_bytes));
}

TEST_CASE("a callback's mistakes are named") {
  const auto repeat = [](std::span<const std::byte> mine, std::span<std::byte> all) {
    for (std::size_t i = 0; i < all.size(); ++i) all[i] = mine[i % mine.size()];
  };
  CHECK(World::from_callback(0, 1, repeat).size() == 1);
  CHECK_HAS(error_of<InputError>([&] { World::from_callback(2, 2, repeat); }), "rank 2 of 2");
  CHECK_HAS(error_of<InputError>([&] { World::from_callback(0, 1, nullptr); }), "no all-gather");
  CHECK_HAS(error_of<InputError>([&] { World::from_callback(0, 2, repeat); }),
            "put rank 0 of 2 where rank 1 of 2 belongs");
}

TEST_CASE("MPI ranks find their hosts") {
  NEED_MPI();
  CHECK(check_succeeds(under_mpirun("abab", ranks_doing("hosts"))) == "0.0 1.0 0.1 1.1 ");
  Words undeclared = ranks_doing("hosts");
  undeclared.insert(undeclared.begin(), {"env", "-u", "HOSTS"});
  CHECK(check_succeeds(under_mpirun("abc", undeclared)) == "0.0 0.1 0.2 ");
}

TEST_CASE("MPI: an error on one host ends the others, who quote it") {
  NEED_MPI();
  CHECK_HAS(check_fails(under_mpirun("aab", ranks_doing("throw"))),
            "rank 2 left while others waited for it in a barrier; rank 2's last error was: the "
            "data ran out");
}

TEST_CASE("MPI: a killed or stopped rank ends the job") {
  NEED_MPI();
  check_fails(under_mpirun("aab", ranks_doing("kill")));
  CHECK_HAS(check_fails(under_mpirun("aab", ranks_doing("stop"))),
            "rank 2 did not come to a barrier within 0.3 s");
}

TEST_CASE("MPI without threads serves one host, and refuses several") {
  NEED_MPI();
  CHECK_HAS(check_succeeds(under_mpirun("aaaa", ranks_doing("hosts", "mpi_single"))), "0.0 0.1 ");
  CHECK_HAS(check_fails(under_mpirun("aabb", ranks_doing("hosts", "mpi_single"))),
            "MPI_THREAD_MULTIPLE");
}

TEST_CASE("a callback over MPI joins several hosts") {
  NEED_MPI();
  const Words job = under_mpirun("aabb", ranks_doing("hosts", "mpi_callback"));
  if (built_with_libfabric()) {
    CHECK_HAS(check_succeeds(job), "0.0 1.0 ");
  } else {
    CHECK_HAS(check_fails(job), "ranks 0 and 1 are on different hosts");
  }
}

}  // namespace zerort::test
