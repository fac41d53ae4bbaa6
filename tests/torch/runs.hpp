// The same training, through a TorchTrainer and through LibTorch alone.
#pragma once

#include <torch/optim/adamw.h>

#include <functional>
#include <map>
#include <string>

#include "tests/torch/modules.hpp"
// After LibTorch, which has a CHECK of its own.
#undef CHECK
#include "tests/support/check.hpp"

namespace zerort::test {

using Tensors = std::map<std::string, Tensor>;
using MakeNet = std::function<std::shared_ptr<Net>()>;

template <class Kind>
std::shared_ptr<Net> make_net() {
  return std::make_shared<Kind>();
}

/// One rank, on the test's own thread.
inline World lone_rank() { return World::from_environment(); }

struct Recipe {
  int stage = 3;
  int ranks = 2;
  int micro_batches = 4;
  int steps = 6;
  std::string type = "fp32";
  TorchOptions options;
  /// Keys to set last.
  std::map<std::string, std::string> keys;

  /// Nothing is kept gathered, and buckets are as small as can be.
  Config config() const {
    Config config = Config::parse(R"({
      "gradient_clipping": 0,
      "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-6, "weight_decay": 0.1}},
      "zero_optimization": {"reduce_bucket_size": 1, "stage3_param_persistence_threshold": 0},
      "zerort": {"timeout_seconds": 60}})");
    config.set("zero_optimization.stage", std::to_string(stage))
        .set("train_micro_batch_size_per_gpu", std::to_string(kRows))
        .set("train_batch_size", std::to_string(kRows * micro_batches));
    if (type != "fp32") config.set(type + ".enabled", "true");
    if (type == "fp16") config.set("fp16.initial_scale_power", "10");
    for (const auto& [key, value] : keys) config.set(key, value);
    return config;
  }

  TorchTrainer trainer(const World& world, Module& module) const {
    TorchOptions quiet = options;
    if (!quiet.engine.log) quiet.engine.log = [](LogLevel, std::string_view) {};
    return {world, config(), module, quiet};
  }
};

inline Tensor loss_of(Net& net, std::int64_t number) {
  const Tensor y = net.forward(noise({kRows, kWidth}, 1000 + number), number);
  return at::mse_loss(y.to(at::kFloat), noise({kRows, kWidth}, 2000 + number));
}

/// Returns the last step's result.
inline StepResult run_steps(TorchTrainer& trainer, Net& net, int steps) {
  StepResult result;
  while (trainer.engine().progress().steps < steps) {
    trainer.backward(loss_of(net, trainer.engine().micro_batch().value_or(0)));
    result = trainer.step();
  }
  return result;
}

/// FP32 copies of the parameters and buffers.
inline Tensors tensors_of(const Module& module) {
  Tensors copies;
  for (const auto& named : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& item : named) {
      copies[item.key()] = item.value().variable_data().to(at::kFloat, false, /*copy=*/true);
    }
  }
  return copies;
}

inline Tensors masters_of(TorchTrainer& trainer, const Module& module) {
  Tensors masters;
  for (const auto& item : module.named_parameters()) {
    const Tensor values = masters[item.key()] = at::empty(item.value().sizes());
    trainer.engine().read(trainer.parameter(item.key()), Field::master,
                          view_of(values).as<float>());
  }
  return masters;
}

struct Outcome {
  Tensors masters;
  /// As the last rank's module has them.
  Tensors tensors;
  StepResult last;
};

inline Outcome train_sharded(const MakeNet& make, const Recipe& recipe) {
  Outcome outcome;
  World::run_threads(recipe.ranks, [&](World& world) {
    const auto net = make();
    TorchTrainer trainer = recipe.trainer(world, *net);
    const StepResult last = run_steps(trainer, *net, recipe.steps);
    Tensors masters = masters_of(trainer, *net);
    const auto scope = trainer.gather_all();
    if (world.rank() + 1 == world.size()) outcome = {std::move(masters), tensors_of(*net), last};
  });
  return outcome;
}

/// As Recipe's.
inline torch::optim::AdamWOptions adamw_options() {
  return torch::optim::AdamWOptions(0.01).eps(1e-6).weight_decay(0.1);
}

/// torch::optim::AdamW on the combined batch, whose loss is the mean of its equal parts' losses.
/// It leaves a parameter with no gradient as it is, unless `zeros_if_unused`.
inline Outcome train_plain(const MakeNet& make, const Recipe& recipe, bool zeros_if_unused = true) {
  const auto net = make();
  std::vector<Tensor> trainable;
  for (const Tensor& tensor : net->parameters()) {
    const auto same = [&](const Tensor& other) { return other.is_same(tensor); };
    if (tensor.requires_grad() && std::none_of(trainable.begin(), trainable.end(), same)) {
      trainable.push_back(tensor);
    }
  }
  torch::optim::AdamW optimizer(trainable, adamw_options());
  double squares = 0;
  for (int step = 0; step < recipe.steps; ++step) {
    optimizer.zero_grad();
    Tensor loss = at::zeros({});
    for (int part = 0; part < recipe.micro_batches; ++part) {
      loss = loss + loss_of(*net, step * recipe.micro_batches + part) / recipe.micro_batches;
    }
    loss.backward();
    squares = 0;
    for (const Tensor& tensor : trainable) {
      if (tensor.grad().defined()) {
        squares += tensor.grad().square().sum().item<double>();
      } else if (zeros_if_unused) {
        tensor.mutable_grad() = at::zeros_like(tensor);
      }
    }
    optimizer.step();
  }
  return {.tensors = tensors_of(*net), .last = {.grad_norm = std::sqrt(squares)}};
}

/// The largest difference in any of `found`. NaN if there is one.
inline double distance(const Tensors& found, const Tensors& expected) {
  std::vector<Tensor> gaps;
  for (const auto& [name, values] : found) gaps.push_back((values - expected.at(name)).abs().max());
  return at::stack(gaps).max().item<double>();
}

/// Options that add each warning to `warnings`.
inline TorchOptions keeping(std::vector<std::string>& warnings) {
  return {.engine = {.log = [&warnings](LogLevel level, std::string_view line) {
            if (level == LogLevel::warning) warnings.emplace_back(line);
          }}};
}

/// What `call` throws, or else nothing. Unlike error_of(), any thread may call it.
template <class Error = std::exception, class Call>
std::string thrown_by(Call call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

/// The message of whatever `call` throws, be it zerort's error or LibTorch's.
template <class Call>
std::string any_error_of(Call call) {
  return error_of<std::exception>(call);
}

}  // namespace zerort::test
