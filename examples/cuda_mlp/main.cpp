// Teaches a ReLU network |x|, in a CUDA loop that has a stream of its own. The engine is given that
// stream at every scope, hook and step, and orders its own work against it.
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>
#include <zerort/zerort.hpp>

#include "common/metrics.hpp"
#include "common/program.hpp"
#include "ops.hpp"

namespace mlp {
namespace {

constexpr auto kGpu = zerort::DeviceKind::cuda;

struct Options {
  int steps = 200;
  int layers = 3;
  int width = 512;
  std::string metrics;
};

struct Layer {
  zerort::Unit unit;
  zerort::Parameter weight;
};

std::vector<Layer> declare_layers(zerort::Model& model, const Options& options) {
  std::vector<Layer> layers;
  for (int i = 0; i < options.layers; ++i) {
    const auto init = [i, width = options.width](std::span<float> values) {
      std::mt19937 random(i);
      std::normal_distribution<float> normal(0, 1 / std::sqrt(static_cast<float>(width)));
      for (float& value : values) value = normal(random);
    };
    const std::string name = "fc" + std::to_string(i);
    zerort::Unit unit = model.add_unit(name);
    layers.push_back(
        {unit, unit.add(name + ".weight", {options.width, options.width}, {.init = init})});
  }
  return layers;
}

class Network {
 public:
  Network(zerort::Engine& engine, const Ops& ops, std::vector<Layer> layers)
      : engine_(engine),
        ops_(ops),
        stream_{ops.stream()},
        layers_(std::move(layers)),
        dy_(ops.new_activations()),
        dx_(ops.new_activations()) {
    for (std::size_t i = 0; i <= layers_.size(); ++i) x_.push_back(ops.new_activations());
  }

  /// A rank with no micro-batch in this round opens the same scopes, and computes nothing.
  zerort::StepResult train_micro_batch() {
    const std::optional<std::int64_t> micro_batch = engine_.micro_batch();
    if (micro_batch) ops_.draw_inputs(*micro_batch, x_.front().get());
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      const zerort::Scope scope = engine_.forward(layers_[i].unit, stream_);
      if (micro_batch) forward(i, weights(scope, i));
    }
    if (micro_batch) ops_.loss_gradient(x_.front().get(), x_.back().get(), dy_.get());
    for (std::size_t i = layers_.size(); i-- > 0;) {
      zerort::Scope scope = engine_.backward(layers_[i].unit, stream_);
      if (micro_batch) backward(i, weights(scope, i));
      scope.close();
    }
    return engine_.step({.stream = stream_});
  }

 private:
  const Number* weights(const zerort::Scope& scope, std::size_t i) const {
    return scope[layers_[i].weight].as<Number>(kGpu).data();
  }

  void forward(std::size_t i, const Number* w) {
    Number* y = x_[i + 1].get();
    ops_.linear(x_[i].get(), w, y);
    if (i + 1 < layers_.size()) ops_.keep_where_positive(y, y);
  }

  void backward(std::size_t i, const Number* w) {
    // cuBLAS writes straight into the loan, and its reduction overlaps the layers below.
    zerort::Gradient dw = engine_.gradient(layers_[i].weight, zerort::Fill::uninitialized, stream_);
    ops_.weight_gradient(x_[i].get(), dy_.get(), dw.view().as<Number>(kGpu).data());
    engine_.gradient_ready(std::move(dw), stream_);
    if (i == 0) return;
    ops_.input_gradient(dy_.get(), w, dx_.get());
    ops_.keep_where_positive(x_[i].get(), dx_.get());
    std::swap(dx_, dy_);
  }

  zerort::Engine& engine_;
  const Ops& ops_;
  zerort::Stream stream_;
  std::vector<Layer> layers_;
  std::vector<std::shared_ptr<Number>> x_;  // Each layer's input, and then the output.
  std::shared_ptr<Number> dy_;
  std::shared_ptr<Number> dx_;
};

void train(const zerort::World& world, const zerort::Config& config, const Options& options) {
  if (config.dtype() != zerort::DType::bf16) throw zerort::InputError("it needs bf16.enabled");
  if (config.tensor_parallel_size() != 1) throw zerort::InputError("it has no tensor parallelism");
  zerort::Model model;
  std::vector<Layer> layers = declare_layers(model, options);
  // The engine comes first, since it makes this rank's GPU the thread's own.
  zerort::Engine engine(world, config, model, {.device = kGpu});
  const Ops ops(static_cast<int>(engine.micro_batch_size()), options.width);
  Network network(engine, ops, std::move(layers));
  example::Metrics metrics(world, options.metrics);

  while (engine.progress().steps < options.steps) {
    const zerort::StepResult result = network.train_micro_batch();
    if (!result.boundary) continue;
    float loss = ops.take_loss() / static_cast<float>(engine.micro_batches_per_step());
    world.all_reduce(std::span(&loss, 1));
    metrics.write(result, loss);
    if (world.rank() == 0 && (result.step % 20 == 1 || result.step == options.steps)) {
      std::printf("step %" PRId64 " loss %.5f\n", result.step, loss);
    }
  }
}

}  // namespace
}  // namespace mlp

int main(int argc, char** argv) {
  mlp::Options options;
  example::Program program("cuda_mlp", "Trains a small network with CUDA and cuBLAS.");
  program.option("--steps", options.steps, "Steps to run", 1);
  program.option("--layers", options.layers, "Linear layers", 1);
  program.option("--width", options.width, "Of the input and of every layer", 1);
  program.option("--metrics", options.metrics, "Gets a JSON line for each step");
  return program.run(argc, argv,
                     [&](auto& world, auto& config) { mlp::train(world, config, options); });
}
