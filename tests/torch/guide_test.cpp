#include "tests/torch/runs.hpp"
// After the tests' own headers, which take LibTorch's CHECK away.
#include "guide/torch_loop.hpp"

namespace zerort::test {

TEST_CASE("the guide's LibTorch loop learns") {
  const auto load = [](std::int64_t number) {
    const Tensor x = noise({kRows, 4}, number);
    return std::pair(x, x.narrow(1, 0, 2) * 2);
  };
  float losses[2] = {};
  World::run_threads(2, [&](World& world) {
    losses[world.rank()] = fit(world, Recipe{.micro_batches = 2}.config(), 400, load);
  });
  // It starts at about 4.
  CHECK(losses[0] < 0.2);
}

}  // namespace zerort::test
