// A small training job with every kind of tensor that a checkpoint carries.
#pragma once

#include <array>
#include <cmath>
#include <map>
#include <optional>
#include <string>
#include <vector>
#include <zerort/zerort.hpp>

namespace zerort::test {

/// Adam on BF16 with a schedule, and six micro-batches a step on any number of ranks.
inline Config sample_config(int stage, const char* bucket = "1000") {
  return Config::parse(R"({
      "train_batch_size": 6, "train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": true},
      "optimizer": {"type": "Adam", "params": {"lr": 0.01, "weight_decay": 0.1}},
      "scheduler": {"type": "WarmupDecayLR", "params":
          {"warmup_max_lr": 0.01, "warmup_num_steps": 4, "total_num_steps": 100}},
      "zero_optimization": {"stage3_param_persistence_threshold": 20},
      "zerort": {"timeout_seconds": 60}})")
      .set("zero_optimization.stage", std::to_string(stage))
      .set("zero_optimization.reduce_bucket_size", bucket);
}

/// Multiples of 1/8 from -2 to 2, which every type holds exactly.
inline float noise(std::int64_t a, std::int64_t b) {
  const auto mixed = static_cast<std::uint64_t>(a * 1'000'003 + b + 1) * 0x9E3779B97F4A7C15;
  return static_cast<float>(static_cast<int>(mixed >> 59) - 16) / 8;
}

/// Everything that an engine shows of itself, by name.
using Snapshot = std::map<std::string, std::vector<float>>;

struct SampleOptions {
  std::int64_t rows = 30;  ///< Of the tied matrix, which has 41 columns.
  int seed = 0;            ///< Of the initial values, so that a load has something to change.
  bool adam = true;        ///< Whether there are moments to show.
  std::function<void(Model&)> extend;
  EngineOptions engine;
};

class SampleJob {
 public:
  SampleJob(const World& world, const Config& config, SampleOptions options = {})
      : seed_(options.seed), adam_(options.adam) {
    units_ = {model_.add_unit("first"), model_.add_unit("middle"), model_.add_unit("last")};
    add(0, "frozen", {700}, {.frozen = true});
    add(0, "empty", {0, 4});
    add(0, "embedding", {options.rows, 41});
    units_[2].tie("head", tensors_.back().parameter);
    add(1, "norm", {7}, {.type = DType::f32});
    add(1, "small frozen", {5}, {.frozen = true});
    add(1, "scalar", {});
    add(1, "rare", {300}, {.skip_if_unused = true});
    add(2, "matrix", {33, 17});
    model_.add_buffer("steps seen", steps_seen_);
    if (!options.engine.log) options.engine.log = [](LogLevel, std::string_view) {};
    if (options.extend) options.extend(model_);
    engine_.emplace(world, config, model_, std::move(options.engine));
  }

  Engine& engine() { return *engine_; }

  /// With `overflow`, the step's gradient is not finite.
  StepResult step(bool overflow = false) {
    StepResult result;
    while (!result.boundary) {
      micro_batch(overflow);
      result = engine_->step();
    }
    ++steps_seen_[0];
    return result;
  }

  void train_to(std::int64_t steps) {
    while (engine_->progress().steps < steps) step();
  }

  void micro_batch(bool overflow = false) {
    for (const Unit& unit : units_) engine_->forward(unit).close();
    for (std::size_t unit = units_.size(); unit-- > 0;) {
      Scope scope = engine_->backward(units_[unit]);
      for (auto tensor = tensors_.rbegin(); tensor != tensors_.rend(); ++tensor) {
        if (tensor->unit == unit) give_gradient(*tensor, scope[tensor->parameter], overflow);
      }
      scope.close();
    }
  }

  Snapshot snapshot() {
    const Progress progress = engine_->progress();
    Snapshot all;
    all["counters"] = {
        static_cast<float>(progress.steps), static_cast<float>(progress.skipped_steps),
        static_cast<float>(progress.micro_batches), static_cast<float>(engine_->loss_scale()),
        static_cast<float>(steps_seen_[0])};
    Scope scope = engine_->gather_all();
    for (const Tensor& tensor : tensors_) all[tensor.name] = widen(scope[tensor.parameter]);
    scope.close();
    for (const Tensor& tensor : tensors_) {
      if (tensor.frozen) continue;
      for (const auto& [prefix, field] : {std::pair{"master/", Field::master},
                                          {"m/", Field::first_moment},
                                          {"v/", Field::second_moment}}) {
        if (!adam_ && field != Field::master) continue;
        std::vector<float>& values = all[prefix + tensor.name] = all[tensor.name];
        engine_->read(tensor.parameter, field, values);
      }
    }
    return all;
  }

 private:
  struct Tensor {
    std::string name;
    std::size_t unit;
    bool frozen;
    Parameter parameter;
  };

  static std::vector<float> widen(const ConstView& view) {
    std::vector<float> values(static_cast<std::size_t>(view.elements()));
    convert(view, values);
    return values;
  }

  void add(std::size_t unit, const std::string& name, const Shape& shape,
           ParameterOptions options = {}) {
    options.init = [salt = seed_ * 100 + std::ssize(tensors_)](std::span<float> values) {
      for (std::int64_t i = 0; float& value : values) value = noise(salt, i++);
    };
    tensors_.push_back({name, unit, options.frozen, units_[unit].add(name, shape, options)});
  }

  /// It depends on the 16-bit weights, so weights that were not restored show in what follows.
  void give_gradient(const Tensor& tensor, const ConstView& weights, bool overflow) {
    const std::optional<std::int64_t> k = engine_->micro_batch();
    if (!k || tensor.frozen || (tensor.name == "rare" && engine_->progress().steps % 2 == 1))
      return;
    std::vector<float> values = widen(weights);
    const auto scale = static_cast<float>(engine_->loss_scale());
    for (std::int64_t i = 0; float& value : values) {
      value = overflow ? INFINITY : (noise(*k, i++) + value / 4) * scale;
    }
    Gradient gradient = engine_->gradient(tensor.parameter, Fill::uninitialized);
    convert(values, gradient.view());
    engine_->gradient_ready(std::move(gradient));
  }

  int seed_;
  bool adam_;
  Model model_;
  std::vector<Unit> units_;
  std::vector<Tensor> tensors_;
  std::array<std::int64_t, 1> steps_seen_{};
  std::optional<Engine> engine_;
};

}  // namespace zerort::test
