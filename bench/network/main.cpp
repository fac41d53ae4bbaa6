// The same collectives over libfabric and over MPI, in one job and on one link.
#include <fmt/core.h>
#include <mpi.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <functional>
#include <span>
#include <vector>

#include "zerort/mpi.hpp"

namespace {

using zerort::World;

constexpr const char* kUsage =
    "usage: [RATE=1gbit] scripts/two-hosts.sh RANKS_PER_HOST bench_network\n"
    "Times collectives of 1 to 64 MiB between hosts, over libfabric and over MPI.\n";
constexpr double kSecondsEach = 1.5;

struct Collective {
  const char* name;
  std::function<void(const World&, std::vector<float>& whole, std::vector<float>& part)> run;
};

double slowest(double seconds) {
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds;
}

/// Median seconds a call. The two take turns, and must give the same result.
std::array<double, 2> race(const std::array<World, 2>& worlds, const Collective& collective,
                           std::size_t bytes) {
  const int rank = worlds[0].rank();
  const std::size_t each = bytes / sizeof(float) / worlds[0].size();
  std::array<std::vector<float>, 2> wholes;
  std::array<std::vector<float>, 2> parts;
  std::array<std::vector<double>, 2> times;
  for (double spent = 0; times[0].size() < 5 || spent < kSecondsEach;) {
    for (const int side : {0, 1}) {
      wholes[side].assign(each * worlds[0].size(), static_cast<float>(rank + 1));
      parts[side].assign(each, static_cast<float>(-rank));
      worlds[side].barrier();
      const auto start = std::chrono::steady_clock::now();
      collective.run(worlds[side], wholes[side], parts[side]);
      const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
      worlds[side].barrier();  // MPI's own waits spin, and would slow a rank that is not done.
      spent += times[side].emplace_back(slowest(took.count()));
    }
  }
  if (wholes[0] != wholes[1] || parts[0] != parts[1]) throw zerort::Error("the results differ");
  for (std::vector<double>& side : times) std::ranges::sort(side);
  return {times[0][times[0].size() / 2], times[1][times[1].size() / 2]};
}

void compare() {
  const World mpi = zerort::world_from_mpi(MPI_COMM_WORLD);
  const World libfabric = World::from_callback(mpi.rank(), mpi.size(), [](auto mine, auto all) {
    const auto count = static_cast<int>(mine.size());
    MPI_Allgather(mine.data(), count, MPI_BYTE, all.data(), count, MPI_BYTE, MPI_COMM_WORLD);
  });
  const Collective collectives[] = {
      {"reduce-scatter", [](auto& on, auto& whole, auto& part) { on.reduce_scatter(whole, part); }},
      {"all-gather", [](auto& on, auto& whole, auto& part) { on.all_gather(part, whole); }},
      {"all-reduce", [](auto& on, auto& whole, auto&) { on.all_reduce(whole); }},
      {"broadcast", [](auto& on, auto& whole, auto&) { on.broadcast(whole, 0); }}};
  if (mpi.rank() == 0) {
    fmt::print("{} ranks, FP32, median milliseconds a call. Above 1, libfabric is faster.\n",
               mpi.size());
    fmt::print("{:<15} {:>4} {:>9} {:>9} {:>6}\n", "", "MiB", "MPI", "libfabric", "ratio");
  }
  for (const Collective& collective : collectives) {
    for (const std::size_t mebibytes : {1, 8, 64}) {
      const auto [theirs, ours] = race({mpi, libfabric}, collective, mebibytes << 20);
      if (libfabric.rank() != 0) continue;
      if (libfabric.network_bytes() == 0) throw zerort::InputError("it takes several hosts");
      fmt::print("{:<15} {:>4} {:>9.2f} {:>9.2f} {:>6.2f}\n", collective.name, mebibytes,
                 1e3 * theirs, 1e3 * ours, theirs / ours);
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc > 1) {
    const bool asked = std::string_view(argv[1]) == "--help";
    std::fputs(kUsage, asked ? stdout : stderr);
    return asked ? 0 : 2;
  }
  try {
    int level = 0;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
    compare();
    MPI_Finalize();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "bench_network: error: %s\n", error.what());
    return dynamic_cast<const zerort::InputError*>(&error) ? 2 : 1;
  }
}
