#include <cmath>
#include <utility>

#include "guide/eigen_loop.hpp"
#include "tests/support/check.hpp"

TEST_CASE("the guide's Eigen loop finds the matrix that made its data") {
  const Matrix truth{{1, -2}, {0.5, 0}, {0, 3}, {-1, 1}};
  const auto load = [&](std::int64_t number, std::int64_t rows) {
    const Matrix x = Matrix::NullaryExpr(rows, 4, [&](Eigen::Index row, Eigen::Index column) {
      return std::sin(static_cast<float>((number * rows + row) * (column + 1)));
    });
    return std::pair<Matrix, Matrix>(x, x * truth);
  };
  // Three micro-batches on two ranks, so one of them sits out a round.
  auto config = zerort::Config::parse(R"({
    "train_batch_size": 12, "train_micro_batch_size_per_gpu": 4,
    "optimizer": {"type": "SGD", "params": {"lr": 0.5}},
    "zero_optimization": {"stage3_param_persistence_threshold": 0}})");
  config.set("zero_optimization.stage", GENERATE("1", "3"));

  Matrix fitted[2];
  zerort::World::run_threads(
      2, [&](zerort::World& world) { fitted[world.rank()] = fit(world, config, 80, load); });
  CHECK(fitted[1].isApprox(truth, 1e-4F));
}
