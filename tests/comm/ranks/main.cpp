// comm_ranks JOIN PART: joins a job in one of the ways that there are, and runs a part of the
// conformance suite. JOIN is environment, threads=N, callback=N, or, for a program that starts MPI
// itself, mpi_comm, mpi_single or mpi_callback.
#include <unistd.h>

#include <atomic>
#include <barrier>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <future>
#include <thread>
#include <vector>

#include "comm/world/world_state.hpp"
#include "tests/checkpoint/sample_job.hpp"
#include "tests/comm/ranks/suite.hpp"

#ifdef ZERORT_HAS_MPI
#include "zerort/mpi.hpp"
#endif

namespace zerort::test {
namespace {

using Body = std::function<void(World&)>;

/// Runs `check` on groups of every size up to the world's. Every other size is in reverse order.
void on_every_size(World& world, const Body& check) {
  check(world);
  for (int first = 1; 2 * first <= world.size(); ++first) {
    const bool low = world.rank() < first;
    World group = world.split(low ? -5 : 7, first % 2 == 0 ? -world.rank() : 0);
    const int size = low ? first : world.size() - first;
    const int place = low ? world.rank() : world.rank() - first;
    expect(group.size() == size && group.rank() == (first % 2 == 0 ? size - 1 - place : place),
           "a split made rank {} of {}", group.rank(), group.size());
    expect(group.local_rank() == world.local_rank(), "a split changed the local rank");
    check(group);
  }
}

void print_hosts(World& world) {
  std::vector<std::int32_t> local_ranks(world.size());
  local_ranks[world.rank()] = world.local_rank();
  world.all_reduce(local_ranks);
  for (int rank = 0; world.rank() == 0 && rank < world.size(); ++rank) {
    fmt::print("{}.{} ", WorldState::of(world).transport->host_of(rank), local_ranks[rank]);
  }
}

/// The last rank comes to grief, while the others wait for it.
void lose_last_rank(World& world, std::string_view how) {
  world.barrier();
  if (world.rank() == world.size() - 1) {
    if (how == "throw") throw std::runtime_error("the data ran out");
    std::raise(how == "kill" ? SIGKILL : SIGSTOP);
  }
  if (how == "stop") world.set_timeout(std::chrono::milliseconds(300));
  world.barrier();
}

/// Rank 0 goes to a barrier while the others gather weights.
void cross_waits(World& world, const char* overlap) {
  SampleJob job(world, sample_config(3).set("zero_optimization.overlap_comm", overlap));
  job.train_to(1);
  world.rank() == 0 ? world.barrier() : job.micro_batch();
}

/// Each rank prints its process. The last comes to a barrier a moment after it has been continued.
void await_suspension(World& world) {
  static std::atomic<bool> continued = false;
  std::signal(SIGCONT, [](int) { continued = true; });
  world.barrier();
  world.set_timeout(std::chrono::seconds(2));
  const bool last = world.rank() == world.size() - 1;
  if (last) std::this_thread::sleep_for(std::chrono::milliseconds(50));
  fmt::print("{}\n", getpid());
  std::fflush(stdout);
  while (last && !continued) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  if (last) std::this_thread::sleep_for(std::chrono::milliseconds(200));
  world.barrier();
}

/// Long enough for the others to probe the last rank twice.
void come_late(World& world) {
  if (world.rank() == world.size() - 1) std::this_thread::sleep_for(std::chrono::seconds(2));
  world.barrier();
}

std::atomic<bool> terminated = false;

void run_part(World& world, std::string_view part) {
  world.set_timeout(std::chrono::seconds(100));
  if (part == "hosts") return print_hosts(world);
  if (part == "failures") return check_failures(world);
  if (part == "reductions") return check_reductions(world);
  if (part == "collectives") return on_every_size(world, check_collectives);
  if (part == "threads") return check_threads(world);
  if (part == "fork") return check_fork(world);
  if (part == "deadlock") return cross_waits(world, "false");
  if (part == "overlapped_deadlock") return cross_waits(world, "true");
  if (part == "suspension") return await_suspension(world);
  if (part == "late") return come_late(world);
  if (part == "handler") return expect(std::raise(SIGTERM) == 0 && terminated, "no handler ran");
  if (part == "allocate") return static_cast<void>(world.allocate(300 << 20));
  lose_last_rank(world, part);
}

void run_reporting(World world, const Body& body) {
  try {
    body(world);
  } catch (const std::exception& error) {
    world.report_error(error.what());
    throw;
  }
}

void run_with_callback(int size, const Body& body) {
  std::barrier meeting(size);
  std::vector<std::span<const std::byte>> offers(size);
  const auto run_rank = [&](int rank) {
    const auto all_gather = [&](std::span<const std::byte> mine, std::span<std::byte> all) {
      offers[rank] = mine;
      meeting.arrive_and_wait();
      for (int from = 0; from < size; ++from) {
        std::memcpy(all.data() + from * mine.size(), offers[from].data(), mine.size());
      }
      meeting.arrive_and_wait();
    };
    run_reporting(World::from_callback(rank, size, all_gather), body);
  };
  std::vector<std::future<void>> ranks(size);
  for (int rank = 0; rank < size; ++rank)
    ranks[rank] = std::async(std::launch::async, run_rank, rank);
  for (auto& rank : ranks) rank.get();
}

#ifdef ZERORT_HAS_MPI
/// As a program that has MPI to itself would: on half of its ranks, and using MPI afterwards.
void run_with_own_mpi(std::string_view join, const Body& body) {
  int level = 0;
  int rank = 0;
  int size = 0;
  expect_error<InputError>([] { world_from_mpi(MPI_COMM_WORLD); }, {"needs MPI to be running"});
  MPI_Init_thread(nullptr, nullptr, join == "mpi_comm" ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE,
                  &level);
  expect_error<InputError>([] { world_from_mpi(MPI_COMM_NULL); }, {"MPI_COMM_NULL"});
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, 0, &half);
  MPI_Comm_rank(half, &rank);
  MPI_Comm_size(half, &size);
  const auto all_gather = [&](std::span<const std::byte> mine, std::span<std::byte> all) {
    const auto count = static_cast<int>(mine.size());
    MPI_Allgather(mine.data(), count, MPI_BYTE, all.data(), count, MPI_BYTE, half);
  };
  const World world =
      join == "mpi_callback" ? World::from_callback(rank, size, all_gather) : world_from_mpi(half);
  run_reporting(world, body);
  MPI_Comm_free(&half);
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_Finalize();  // The world outlives it.
}
#endif

/// Rank r is on the host that the r-th letter of HOSTS names.
void choose_host() {
  const char* hosts = std::getenv("HOSTS");
  const char* rank = std::getenv("OMPI_COMM_WORLD_RANK");
  if (rank == nullptr) rank = std::getenv("PMI_RANK");
  if (hosts == nullptr || rank == nullptr) return;
  setenv("ZERORT_HOST", std::string(1, hosts[std::stoi(rank)]).c_str(), 1);
}

void run_job(const std::string& join, const Body& body) {
  choose_host();
  const auto size = [&] { return std::stoi(join.substr(join.find('=') + 1)); };
  if (join.starts_with("threads=")) return World::run_threads(size(), body);
  if (join.starts_with("callback=")) return run_with_callback(size(), body);
#ifdef ZERORT_HAS_MPI
  if (join.starts_with("mpi_")) return run_with_own_mpi(join, body);
#endif
  run_reporting(World::from_environment(), body);
}

}  // namespace
}  // namespace zerort::test

int main(int argc, char** argv) {
  try {
    if (argc != 3) throw std::invalid_argument("usage: comm_ranks JOIN PART");
    if (std::string_view(argv[2]) == "handler") {
      std::signal(SIGTERM, [](int) { zerort::test::terminated = true; });
    }
    zerort::test::run_job(argv[1],
                          [&](zerort::World& world) { zerort::test::run_part(world, argv[2]); });
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
