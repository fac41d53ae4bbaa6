#include <vector>
#include <zerort/eigen.hpp>

#include "tests/support/check.hpp"

namespace zerort::eigen {
namespace {

/// Small whole numbers, whose products and sums are exact in any order.
Matrix pattern(int rows, int columns, int seed) {
  Matrix values(rows, columns);
  for (int at = 0; at < values.size(); ++at)
    values(at) = static_cast<float>((at * at + seed * at) % 7 - 3);
  return values;
}

ParameterOptions starting_at(const Matrix& values) {
  return {.init = [values](std::span<float> out) {
    std::copy_n(values.data(), out.size(), out.data());
  }};
}

Config tensor_config(int size, bool overlap) {
  return Config::parse(R"({"train_batch_size": 1, "optimizer": {"type": "SGD"}})")
      .set("tensor_parallel.autotp_size", std::to_string(size))
      .set("tensor_parallel.tp_overlap_comm", overlap ? "true" : "false");
}

Matrix whole_gradient(Engine& engine, const ShardedParameter& parameter, int rows, int columns) {
  Matrix values(rows, columns);
  parameter.read(engine, Field::gradient, view(values).as<float>());
  return values;
}

}  // namespace

TEST_CASE("a column-parallel and a row-parallel layer are the plain pair, in a group of any size") {
  const Matrix x = pattern(5, 4, 1);
  const Matrix w1 = pattern(4, 6, 2);
  const Matrix b1 = pattern(1, 6, 3);
  const Matrix w2 = pattern(6, 3, 4);
  const Matrix b2 = pattern(1, 3, 5);
  const Matrix dy = pattern(5, 3, 6);
  const Matrix ones = Matrix::Ones(5, 1);
  const Matrix h = x * w1 + ones * b1;
  const Matrix dh = dy * w2.transpose();
  const std::vector<Matrix> expected{h * w2 + ones * b2, dh * w1.transpose(),
                                     x.transpose() * dh, ones.transpose() * dh,
                                     h.transpose() * dy, ones.transpose() * dy};

  const int size = GENERATE(1, 2, 3);
  const bool overlap = GENERATE(false, true);
  std::vector<std::vector<Matrix>> found(size);
  World::run_threads(size, [&](World& world) {
    const Config config = tensor_config(size, overlap);
    const TensorRank rank = TensorRank::of(world, config);
    Model model;
    Unit unit = model.add_unit("pair");
    const ColumnParallelLinear up(unit, "up", rank, {4, 6, starting_at(w1), starting_at(b1)});
    const RowParallelLinear down(unit, "down", rank, {6, 3, starting_at(w2), starting_at(b2)});
    Engine engine(world, config, model);

    const Matrix middle = up.forward(engine.forward(unit), x);
    const Matrix y = down.forward(engine, engine.forward(unit), middle);
    Scope scope = engine.backward(unit);
    const Matrix dx = up.backward(engine, scope, x, down.backward(engine, scope, middle, dy));
    scope.close();
    engine.finish_gradients();
    found[world.rank()] = {y,
                           dx,
                           whole_gradient(engine, up.weight(), 4, 6),
                           whole_gradient(engine, up.bias(), 1, 6),
                           whole_gradient(engine, down.weight(), 6, 3),
                           whole_gradient(engine, down.bias(), 1, 3)};
  });
  for (const std::vector<Matrix>& results : found) CHECK(results == expected);
}

TEST_CASE("each rank gets its share of every part of a fused layer, even a frozen one") {
  std::vector<Matrix> found(2);
  World::run_threads(2, [&](World& world) {
    const Config config = tensor_config(2, true);
    ParameterOptions weight = starting_at(Eigen::RowVectorXf::LinSpaced(8, 0, 7));
    weight.frozen = true;
    Model model;
    Unit unit = model.add_unit("fused");
    const ColumnParallelLinear layer(unit, "kv", TensorRank::of(world, config), {1, 8, weight}, 2);
    Engine engine(world, config, model);
    const Matrix y = layer.forward(engine.forward(unit), Matrix::Ones(1, 1));
    layer.backward(engine, engine.backward(unit), Matrix::Ones(1, 1), y);
    engine.step();
    found[world.rank()] = y;
  });
  CHECK(found[0] == Matrix{{0, 1, 4, 5}});
  CHECK(found[1] == Matrix{{2, 3, 6, 7}});
}

TEST_CASE("Muon refuses a fused layer's slices by name, be it only the bias that trains") {
  const bool frozen = GENERATE(false, true);
  const auto start = [&](World& world) {
    const Config config = tensor_config(2, false).set("optimizer.type", "Muon");
    Model model;
    Unit unit = model.add_unit("fused");
    const ColumnParallelLinear layer(unit, "kv", TensorRank::of(world, config),
                                     {4, 8, {.frozen = frozen}}, 2);
    const Engine engine(world, config, model);
  };
  CHECK_HAS(test::error_of<InputError>([&] { World::run_threads(2, start); }),
            frozen ? "Muon, but 'kv.bias'" : "Muon, but 'kv.weight'");
}

TEST_CASE("a layer that its group cannot divide, or an input of the wrong size, is refused") {
  using test::error_of;
  Model model;
  Unit unit = model.add_unit("unit");
  CHECK_HAS(error_of<InputError>([&] { RowParallelLinear(unit, "a", {0, 2}, {5, 4}); }),
            "a.weight is [5, 4], so its dimension 0 cannot be split among 2");
  CHECK_HAS(error_of<InputError>([&] { ColumnParallelLinear(unit, "b", {}, {5, 4}, 3); }),
            "b has 4 outputs, which do not make 3 equal parts");

  const ColumnParallelLinear layer(unit, "c", {}, {5, 4});
  CHECK_HAS(error_of<InputError>([&] {
              World::run_threads(1, [&](World& world) {
                Engine engine(world, tensor_config(1, false), model);
                layer.forward(engine.forward(unit), Matrix::Ones(2, 4));
              });
            }),
            "input has 4 columns; on this rank it must have 5");
}

}  // namespace zerort::eigen
