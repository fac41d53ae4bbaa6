#include "tests/cuda/training.hpp"

#include <cmath>
#include <cstring>

#include "runtime/runtime.hpp"
#include "tests/support/simulated_gpu.hpp"
#include "tests/support/simulated_hosts.hpp"
#include "zerort/zerort.hpp"

namespace zerort::test {
namespace {

constexpr int kUnits = 4;
constexpr std::int64_t kMatrix = 32 * 41;

struct Layer {
  Unit unit;
  Parameter matrix;
  Parameter bias;  // Small enough to be resident.
  Parameter frozen;
};

Config config_of(const Training& training) {
  Config config = Config::parse(R"({
    "train_batch_size": 4, "train_micro_batch_size_per_gpu": 1,
    "bf16": {"enabled": true},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.05, "weight_decay": 0.1}},
    "zero_optimization": {"reduce_bucket_size": 512, "stage3_param_persistence_threshold": 100},
    "zerort": {"timeout_seconds": 60}
  })");
  config.set("zero_optimization.stage", std::to_string(training.stage));
  for (const auto& [key, value] : training.keys) config.set(key, value);
  return config;
}

std::vector<Layer> declare_layers(Model& model) {
  std::vector<Layer> layers;
  for (int i = 0; i < kUnits; ++i) {
    const auto init = [i](std::span<float> values) {
      for (std::size_t at = 0; at < values.size(); ++at) {
        values[at] = std::sin(static_cast<float>(at * (i + 1) + 1));
      }
    };
    const std::string name = std::to_string(i);
    Unit unit = model.add_unit(name);
    layers.push_back({unit, unit.add(name + ".matrix", {32, 41}, {.init = init}),
                      unit.add(name + ".bias", {41}, {.init = init}),
                      unit.add(name + ".frozen", {kMatrix}, {.init = init, .frozen = true})});
  }
  return layers;
}

class Loop {
 public:
  Loop(Engine& engine, const std::vector<Layer>& layers)
      : engine_(engine),
        runtime_(Runtime::of(engine)),
        layers_(layers),
        stream_(runtime_.device().is_host() ? Stream{} : runtime_.device().create_stream("caller")),
        activations_(runtime_.device().allocate(kUnits * kMatrix * 4)),
        own_gradients_(runtime_.device().allocate(kUnits * kAlignment)) {}
  ~Loop() { runtime_.device().shut_down(); }

  StepResult micro_batch() {
    const float scale = 1 + static_cast<float>(engine_.micro_batch().value()) / 7;
    for (int i = 0; i < kUnits; ++i) forward(i, scale);
    for (int i = kUnits; i-- > 0;) backward(i);
    return engine_.step({.stream = stream_});
  }

 private:
  void* activation(int layer) const { return activations_.data() + layer * kMatrix * 4; }

  void add(const ConstView& weights, int layer) {
    runtime_.backend.kernels->accumulate({{weights.address(),
                                           DType::bf16,
                                           weights.elements(),
                                           {activation(layer), DType::f32, false}}},
                                         stream_);
  }

  void forward(int i, float scale) {
    const Scope scope = engine_.forward(layers_[i].unit, stream_);
    runtime_.backend.kernels->convert({{scope[layers_[i].matrix].address(), DType::bf16,
                                        activation(i), DType::f32, kMatrix, scale}},
                                      stream_);
    add(scope[layers_[i].bias], i);
  }

  /// One gradient is on loan, and one in a buffer that is spoilt as soon as it is released.
  void backward(int i) {
    const Layer& layer = layers_[i];
    const Scope scope = engine_.backward(layer.unit, stream_);
    add(scope[layer.frozen], i);
    Gradient loan = engine_.gradient(layer.matrix, Fill::zeros, stream_);
    const View own(own_gradients_.data() + i * kAlignment, DType::bf16, {41},
                   runtime_.device().kind());
    for (const View& to : {loan.view(), own}) {
      runtime_.backend.kernels->convert(
          {{activation(i), DType::f32, to.address(), DType::bf16, to.elements()}}, stream_);
    }
    const auto spoil = [this, own] {
      runtime_.device().zero(own.address(), bytes_of(DType::bf16, 41), stream_);
    };
    engine_.gradient_ready(layer.bias, own, spoil, stream_);
    engine_.gradient_ready(std::move(loan), stream_);
  }

  Engine& engine_;
  Runtime& runtime_;
  const std::vector<Layer>& layers_;
  Stream stream_;
  Buffer activations_;
  Buffer own_gradients_;
};

Trained train_rank(Engine& engine, const std::vector<Layer>& layers, const Training& training) {
  const auto* gpu = dynamic_cast<const SimulatedGpu*>(&Runtime::of(engine).device());
  const auto read_backs = [&] { return gpu == nullptr ? 0 : gpu->read_backs(); };
  Loop loop(engine, layers);
  Trained trained;
  while (engine.progress().steps < training.steps) {
    trained.allocations = -engine.memory().allocations;
    trained.read_backs = -read_backs();
    StepResult result;
    while (!result.boundary) result = loop.micro_batch();
    trained.norms.push_back(result.grad_norm);
    trained.allocations += engine.memory().allocations;
    trained.read_backs += read_backs();
  }
  trained.memory = engine.memory();
  if (gpu != nullptr) trained.overlaps = gpu->overlaps;
  for (const Layer& layer : layers) {
    for (const auto& [parameter, size] : {std::pair(layer.matrix, kMatrix), {layer.bias, 41}}) {
      trained.masters.resize(trained.masters.size() + size);
      engine.read(parameter, Field::master, std::span(trained.masters).last(size));
    }
  }
  return trained;
}

}  // namespace

bool Trained::same_bits(const Trained& other) const {
  return !masters.empty() && masters.size() == other.masters.size() &&
         std::memcmp(masters.data(), other.masters.data(), masters.size() * 4) == 0 &&
         norms.back() == other.norms.back();
}

Trained train_on(DeviceKind device, const MakeBackend& make, const Training& training) {
  const Config config = config_of(training);
  const bool saves = !training.checkpoints.empty();
  const bool resumes = saves && std::filesystem::exists(training.checkpoints);
  Trained first;
  const auto train = [&](World& world, const auto&...) {
    Model model;
    const std::vector<Layer> layers = declare_layers(model);
    Engine engine = Runtime::start(
        world, config, model, {.device = device, .log = [](LogLevel, std::string_view) {}}, make);
    if (resumes) load_checkpoint(engine, training.checkpoints);
    Trained trained = train_rank(engine, layers, training);
    if (saves) Checkpoints(engine, training.checkpoints).save();
    if (world.rank() == 0) first = std::move(trained);
  };
  training.hosts.empty() ? World::run_threads(training.ranks, train)
                         : run_on_hosts(training.hosts, train);
  return first;
}

}  // namespace zerort::test
