// A World's collectives, used with no engine: zerort launch -n 3 collectives
#include <cmath>
#include <cstdio>
#include <optional>
#include <random>
#include <string_view>
#include <vector>
#include <zerort/zerort.hpp>

namespace {

using zerort::BFloat16;

std::vector<BFloat16> values_of(int rank, std::size_t count) {
  std::mt19937 random(rank);
  std::normal_distribution<float> normal;
  std::vector<BFloat16> values(count);
  for (BFloat16& value : values) value = BFloat16(normal(random));
  return values;
}

/// Any number of ranks and any length will do. A short sum takes one shot, and a long one two.
void show_all_reduce(const zerort::World& world, std::size_t count) {
  std::vector<BFloat16> sum = values_of(world.rank(), count);
  world.all_reduce(sum);

  std::vector<BFloat16> first = sum;
  world.broadcast(first, 0);
  std::vector<std::int64_t> differing = {0};
  for (std::size_t i = 0; i < count; ++i) differing[0] += sum[i].bits != first[i].bits ? 1 : 0;
  world.all_reduce(differing);
  if (world.rank() != 0) return;

  // The sum is kept in FP32 and rounded once. Compare it with one that is rounded at every add.
  std::vector<double> exact(count);
  std::vector<BFloat16> stepwise(count, BFloat16(0));
  for (int rank = 0; rank < world.size(); ++rank) {
    const std::vector<BFloat16> terms = values_of(rank, count);
    for (std::size_t i = 0; i < count; ++i) {
      exact[i] += static_cast<float>(terms[i]);
      stepwise[i] = BFloat16(static_cast<float>(stepwise[i]) + static_cast<float>(terms[i]));
    }
  }
  const auto error_of = [&](const std::vector<BFloat16>& values) {
    double squares = 0;
    for (std::size_t i = 0; i < count; ++i) {
      squares += std::pow(static_cast<float>(values[i]) - exact[i], 2);
    }
    return std::sqrt(squares / static_cast<double>(count));
  };
  std::printf(
      "all-reduce of %zu BF16: RMS error %.2e (rounding every add: %.2e); %lld differ "
      "between ranks\n",
      count, error_of(sum), error_of(stepwise), static_cast<long long>(differing[0]));
}

/// An all-reduce by its halves, with the caller's own work on its part in between.
void show_halves(const zerort::World& world) {
  const std::vector<float> values(2 * world.size(), static_cast<float>(world.rank()));
  std::vector<float> mine(2);
  world.reduce_scatter(values, mine);
  for (float& value : mine) value /= static_cast<float>(world.size());

  std::vector<float> means(values.size());
  zerort::Request gather = world.all_gather_async(mine, means);
  const double squares = zerort::sum_of_squares(values);  // Anything that leaves `means` alone.
  gather.wait();
  if (world.rank() != world.size() - 1) return;
  std::printf("the mean rank is %g, gathered while the last computed %g\n", means[0], squares);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc > 1) {
    const bool asked = std::string_view(argv[1]) == "--help";
    std::fputs("usage: zerort launch -n RANKS collectives\nShows a World's collectives.\n",
               asked ? stdout : stderr);
    return asked ? 0 : 2;
  }
  std::optional<zerort::World> world;
  try {
    world = zerort::World::from_environment();
    show_all_reduce(*world, 1001);
    show_all_reduce(*world, 1'000'003);
    show_halves(*world);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "collectives: error: %s\n", error.what());
    if (world) world->report_error(error.what());
    return 1;
  }
}
