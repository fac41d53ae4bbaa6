// How much communication hides behind arithmetic. Run it on hosts whose link is slow enough to see.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <string>
#include <vector>
#include <zerort/eigen.hpp>

#include "common/program.hpp"

namespace {

using zerort::eigen::Loan;
using zerort::eigen::Matrix;
using Work = std::function<void()>;

struct Sizes {
  int rows = 512;
  int width = 1024;
  int layers = 16;
  int turns = 5;
};

/// Median milliseconds on the slowest rank. The works take turns, after one to warm up.
std::vector<double> race(const zerort::World& world, int turns, const std::vector<Work>& works) {
  std::vector<std::vector<double>> times(works.size());
  for (int turn = 0; turn <= turns; ++turn) {
    for (std::size_t index = 0; index < works.size(); ++index) {
      world.barrier();
      const auto start = std::chrono::steady_clock::now();
      works[index]();
      const std::chrono::duration<double, std::milli> took =
          std::chrono::steady_clock::now() - start;
      std::vector<double> all(world.size());
      world.all_gather(std::vector{took.count()}, all);
      if (turn > 0) times[index].push_back(std::ranges::max(all));
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& each : times) {
    std::ranges::sort(each);
    medians.push_back(each[each.size() / 2]);
  }
  return medians;
}

/// Times the two parts alone, and a pass that has both, without overlap and with it.
void report(const zerort::World& world, const char* name, int turns, const Work& traffic,
            const Work& arithmetic, const Work& serial, const Work& overlapped) {
  const std::vector<double> ms = race(world, turns, {traffic, arithmetic, serial, overlapped});
  if (world.rank() != 0) return;
  std::printf("%-18s %9.1f %11.1f %9.1f %11.1f %6.0f%%\n", name, ms[0], ms[1], ms[2], ms[3],
              100 * (ms[2] - ms[3]) / std::min(ms[0], ms[1]));
}

/// No step ever comes to its boundary, so only the backward pass is timed.
zerort::Config without_updates(zerort::Config config) {
  return config.set("train_batch_size", "null").set("gradient_accumulation_steps", "1000000");
}

const zerort::EngineOptions kQuiet{.log = [](zerort::LogLevel, std::string_view) {}};

struct TensorParallelLayer {
  TensorParallelLayer(const zerort::World& world, const zerort::Config& config, int width,
                      bool overlap)
      : unit(model.add_unit("layer")),
        layer(unit, "layer", {world.rank(), world.size(), overlap},
              {.inputs = width, .outputs = std::int64_t{width} * world.size()}),
        engine(world,
               without_updates(config).set("tensor_parallel.autotp_size",
                                           std::to_string(world.size())),
               model, kQuiet) {}

  void backward(const Matrix& x, const Matrix& dy) {
    layer.backward(engine, engine.backward(unit), x, dy);
    engine.step();
  }

  zerort::Model model;
  zerort::Unit unit;
  zerort::eigen::ColumnParallelLinear layer;
  zerort::Engine engine;
};

/// The all-reduce of a column-parallel layer's input gradient, behind its weight gradient.
void bench_tensor_parallel(const zerort::World& world, const zerort::Config& config, Sizes sizes) {
  const int rows = sizes.rows;
  const Matrix x = Matrix::Random(rows, sizes.width);
  const Matrix dy = Matrix::Random(rows, sizes.width);
  Matrix dx = Matrix::Zero(rows, sizes.width);
  Matrix dw(sizes.width, sizes.width);
  TensorParallelLayer serial(world, config, sizes.width, false);
  TensorParallelLayer overlapped(world, config, sizes.width, true);
  report(
      world, "tensor all-reduce", sizes.turns, [&] { world.all_reduce(zerort::eigen::view(dx)); },
      [&] { dw.noalias() = x.transpose() * dy; }, [&] { serial.backward(x, dy); },
      [&] { overlapped.backward(x, dy); });
}

class Stack {
 public:
  Stack(const zerort::World& world, const zerort::Config& config, Sizes sizes, bool overlap)
      : engine_(world,
                without_updates(config).set("zero_optimization.overlap_comm",
                                            overlap ? "true" : "false"),
                declare(sizes), kQuiet) {}

  void backward(const std::function<void(Eigen::Map<Matrix>)>& write_gradient) {
    for (std::size_t layer = units_.size(); layer-- > 0;) {
      const zerort::Scope scope = engine_.backward(units_[layer]);
      Loan loan(engine_, weights_[layer], zerort::Fill::uninitialized);
      write_gradient(loan.matrix());
      loan.ready();
    }
    // A forced boundary waits for the last bucket. Discarding it leaves out the update.
    engine_.finish_gradients({.force_boundary = true});
    engine_.discard();
  }

 private:
  zerort::Model declare(Sizes sizes) {
    zerort::Model model;
    for (int layer = 0; layer < sizes.layers; ++layer) {
      const std::string name = "layer." + std::to_string(layer);
      units_.push_back(model.add_unit(name));
      weights_.push_back(units_.back().add(name + ".weight", {sizes.width, sizes.width}));
    }
    return model;
  }

  std::vector<zerort::Unit> units_;
  std::vector<zerort::Parameter> weights_;
  zerort::Engine engine_;
};

/// The reduction of each layer's gradient, behind the next layer's backward pass.
void bench_reduction(const zerort::World& world, const zerort::Config& config, Sizes sizes) {
  const Matrix x = Matrix::Random(sizes.rows, sizes.width);
  const Matrix dy = Matrix::Random(sizes.rows, sizes.width);
  Matrix dw(sizes.width, sizes.width);
  const auto multiply = [&](auto&& gradient) { gradient.noalias() = x.transpose() * dy; };
  Stack serial(world, config, sizes, false);
  Stack overlapped(world, config, sizes, true);
  report(
      world, "gradient reduction", sizes.turns,
      [&] { serial.backward([](auto gradient) { gradient.setZero(); }); },
      [&] {
        for (int layer = 0; layer < sizes.layers; ++layer) multiply(dw);
      },
      [&] { serial.backward(multiply); }, [&] { overlapped.backward(multiply); });
}

}  // namespace

int main(int argc, char** argv) {
  example::Program program("bench_overlap", "Measures how much communication hides behind work.");
  Sizes sizes;
  program.option("--rows", sizes.rows, "Tokens in a micro-batch", 1);
  program.option("--width", sizes.width, "A layer's inputs, and its outputs on a rank", 1);
  program.option("--layers", sizes.layers, "Layers whose gradients are reduced", 1);
  program.option("--turns", sizes.turns, "Timings of each kind", 1);
  return program.run(argc, argv, [&](zerort::World& world, zerort::Config& config) {
    if (world.size() < 2) throw zerort::InputError("it takes 2 or more ranks");
    config.supply("optimizer.params.lr", "0");
    if (world.rank() == 0) {
      std::printf("%-18s %9s %11s %9s %11s %7s\n", "median ms", "traffic", "arithmetic", "serial",
                  "overlapped", "hidden");
    }
    bench_tensor_parallel(world, config, sizes);
    bench_reduction(world, config, sizes);
  });
}
