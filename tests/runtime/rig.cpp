#include "tests/runtime/rig.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "runtime/runtime.hpp"
#include "tests/support/simulated_gpu.hpp"

namespace zerort::test {

std::string_view test_device() {
  const char* chosen = std::getenv("ZERORT_TEST_DEVICE");
  return chosen == nullptr ? "cpu" : chosen;
}

Config config_for(int stage, int micro_batches, const Keys& keys) {
  Config config = Config::parse(R"({
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": 0,
    "bf16": {"enabled": true},
    "optimizer": {"type": "SGD", "params": {"lr": 1}},
    "zero_optimization": {"stage3_param_persistence_threshold": 0},
    "zerort": {"timeout_seconds": 60}
  })");
  config.set("zero_optimization.stage", std::to_string(stage));
  config.set("train_batch_size", std::to_string(micro_batches));
  for (const auto& [key, value] : keys) config.set(key, value);
  return config;
}

Engine start_engine(const World& world, const Config& config, const Model& model,
                    EngineOptions options, Medium sums) {
  if (!options.log) options.log = [](LogLevel, std::string_view) {};
  const std::string_view device = test_device();
  Config chosen = config;
  const auto asks_for_disk = [&](const Keys::value_type& block) {
    return config.get(block.first + ".device") == "nvme";
  };
  if (device.find('-') != std::string_view::npos && !asks_for_disk(kOptimizerOnDisk) &&
      !asks_for_disk(kWeightsOnDisk)) {
    const bool on_disk = device.ends_with("disk");
    for (const auto& [block, disk] : {kOptimizerOnDisk, kWeightsOnDisk})
      chosen.set(block, on_disk ? disk : R"({"device": "cpu"})");
    if (on_disk && config.stage() > 0) sums = Medium::disk;
  }
  if (device.starts_with("cpu"))
    return Runtime::start(world, chosen, model, std::move(options), make_backend, sums);

  options.device = DeviceKind::cuda;
  static std::atomic<std::uint64_t> engines = 0;
  return Runtime::start(
      world, chosen, model, std::move(options),
      simulated_backend({.seed = ++engines, .peer_memory = !device.ends_with("offload")}), sums);
}

void put(Engine& engine, const View& view, const Floats& values) {
  std::vector<std::byte> rounded(view.bytes());
  convert(values, View(rounded.data(), view.type(), view.shape()));
  Device& device = Runtime::of(engine).device();
  if (auto* gpu = dynamic_cast<SimulatedGpu*>(&device)) {
    // Like a caller's kernel, it has not run yet when the engine hears of it.
    return gpu->launch(
        {}, [=] { std::ranges::copy(rounded, static_cast<std::byte*>(view.address())); });
  }
  device.copy(view.address(), rounded.data(), std::ssize(rounded), {});
  device.synchronize({});
}

Floats get(Engine& engine, const ConstView& view) {
  std::vector<std::byte> rounded(view.bytes());
  Device& device = Runtime::of(engine).device();
  device.copy(rounded.data(), view.address(), std::ssize(rounded), {});
  device.synchronize({});
  Floats values(view.elements());
  convert(ConstView(rounded.data(), view.type(), view.shape()), values);
  return values;
}

std::function<void(std::span<float>)> filled_with(float value) {
  return [value](std::span<float> values) { std::fill(values.begin(), values.end(), value); };
}

Rig::Rig(const World& world, const Config& config, const std::vector<Tensor>& tensors,
         EngineOptions options, Medium sums)
    : tensors_(tensors),
      type_(config.dtype()),
      engine(start_engine(world, config, declare(), std::move(options), sums)) {}

Model Rig::declare() {
  Model model;
  std::vector<std::string> names;
  for (const Tensor& tensor : tensors_) {
    const std::size_t unit = std::find(names.begin(), names.end(), tensor.unit) - names.begin();
    if (unit == names.size()) units.push_back(model.add_unit(names.emplace_back(tensor.unit)));
    unit_index_.push_back(unit);
    parameters.push_back(units[unit].add(tensor.name, tensor.shape, tensor.options));
  }
  return model;
}

void Rig::give(std::size_t tensor, const Floats& values) {
  Gradient loan = engine.gradient(parameters[tensor], Fill::uninitialized);
  put(engine, loan.view(), values);
  engine.gradient_ready(std::move(loan));
}

void Rig::hand_in(std::size_t tensor, const Floats& values) {
  Device& device = Runtime::of(engine).device();
  const DType type = tensors_[tensor].options.type.value_or(type_);
  const std::int64_t bytes = bytes_of(type, std::ssize(values));
  const Buffer buffer = device.allocate(bytes);
  const View view(buffer.data(), type, tensors_[tensor].shape, device.kind());
  put(engine, view, values);
  engine.gradient_ready(parameters[tensor], view, [&device, buffer, bytes] {
    const std::vector<std::uint8_t> not_numbers(bytes, 0xFF);
    device.copy(buffer.data(), not_numbers.data(), bytes, {});
    device.synchronize({});
  });
}

Floats Rig::read(std::size_t tensor, Field field) {
  Floats values(size(tensor));
  engine.read(parameters[tensor], field, values);
  return values;
}

Floats Rig::weights(std::size_t tensor) {
  const Scope scope = engine.forward(unit_of(tensor));
  return get(engine, scope[parameters[tensor]]);
}

Floats all_masters(Rig& rig) {
  Floats all;
  for (std::size_t tensor = 0; tensor < rig.parameters.size(); ++tensor) {
    for (const float value : rig.read(tensor)) all.push_back(value);
  }
  return all;
}

bool same_bits(const Floats& a, const Floats& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](float x, float y) {
    return std::bit_cast<std::uint32_t>(x) == std::bit_cast<std::uint32_t>(y);
  });
}

double farthest_from(const Floats& values, double expected) {
  double farthest = values.empty() ? NAN : 0;
  for (const float value : values) {
    if (std::isnan(value)) return NAN;
    farthest = std::max(farthest, std::abs(value - expected));
  }
  return farthest;
}

}  // namespace zerort::test
