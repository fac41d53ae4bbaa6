#include "tests/optimizer/trial.hpp"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <numeric>
#include <random>

namespace zerort::test {
namespace {

constexpr double kTrialClip = 5;

/// Exact in BF16, and so are sums of a few of them in FP32.
Doubles made_up(const TrialTensor& tensor, std::int64_t draw) {
  std::seed_seq seeds(tensor.name.begin(), tensor.name.end());
  std::mt19937 random(seeds);
  random.seed(random() + draw);
  Doubles values(tensor.shape.elements());
  for (double& value : values) value = (static_cast<double>(random() % 255) - 127) / 256;
  return values;
}

Doubles initial_values(const TrialTensor& tensor) {
  Doubles values = made_up(tensor, -1);
  for (double& value : values) value = static_cast<float>(value * tensor.magnitude);
  return values;
}

bool gets_gradient(const TrialTensor& tensor, std::int64_t micro_batch) {
  return !tensor.skips || micro_batch / Trial::kMicroBatches != 1;
}

/// One rank's part of a tensor.
struct Held {
  Held(const TrialTensor& whole, int tensor_rank, int tensor_ranks) : tensor(whole) {
    std::vector extents(whole.shape.extents().begin(), whole.shape.extents().end());
    std::int64_t stride = 1;
    std::int64_t length = whole.shape.elements();
    if (whole.split) {
      stride = std::accumulate(extents.begin() + *whole.split + 1, extents.end(), stride,
                               std::multiplies());
      length = extents[*whole.split] /= tensor_ranks;
    }
    shape = Shape(extents);
    for (std::int64_t i = 0; i < whole.shape.elements(); ++i) {
      if (!whole.split || i / stride / length % tensor_ranks == tensor_rank) places.push_back(i);
    }
  }

  std::vector<float> part_of(const Doubles& values) const {
    std::vector<float> part;
    part.reserve(places.size());
    for (const std::int64_t i : places) part.push_back(static_cast<float>(values[i]));
    return part;
  }

  void declare(Model& model) {
    ParameterOptions options{.group = model.add_group(tensor.group),
                             .skip_if_unused = tensor.skips,
                             .split_dimension = tensor.split.value_or(0)};
    options.init = [part = part_of(initial_values(tensor))](std::span<float> values) {
      std::ranges::copy(part, values.begin());
    };
    if (tensor.split) options.placement = Placement::tensor_sharded;
    if (tensor.local) options.placement = Placement::rank_local;
    parameter = model.add_unit(tensor.name).add(tensor.name, shape, options);
  }

  /// A rank-local tensor takes one gradient a step, so that the ranks make no difference to it.
  void give(Engine& engine, std::int64_t micro_batch, bool first_round) const {
    if (!gets_gradient(tensor, micro_batch) || (tensor.local && !first_round)) return;
    if (tensor.local) micro_batch -= micro_batch % Trial::kMicroBatches;
    Gradient loan = engine.gradient(parameter);
    convert(part_of(made_up(tensor, micro_batch)), loan.view());
    engine.gradient_ready(std::move(loan));
  }

  const TrialTensor& tensor;
  Shape shape;
  std::vector<std::int64_t> places;
  Parameter parameter;
};

Config config_of(const Trial& trial, int stage, int tensor_ranks) {
  Config config = Config::parse(R"({
    "bf16": {"enabled": true}, "train_micro_batch_size_per_gpu": 1,
    "zero_optimization": {"reduce_bucket_size": 700, "stage3_param_persistence_threshold": 10},
    "zerort": {"timeout_seconds": 60}})");
  config.set("train_batch_size", std::to_string(Trial::kMicroBatches))
      .set("gradient_clipping", std::to_string(kTrialClip))
      .set("zero_optimization.stage", std::to_string(stage))
      .set("tensor_parallel.autotp_size", std::to_string(tensor_ranks))
      .set("optimizer.type", trial.recipe.type)
      .set("optimizer.params", trial.params);
  for (const auto& [key, value] : trial.keys) config.set(key, value);
  return config;
}

void train_a_step(Engine& engine, const std::vector<Held>& held) {
  for (bool first_round = true;; first_round = false) {
    if (const std::optional<std::int64_t> micro_batch = engine.micro_batch()) {
      for (auto each = held.rbegin(); each != held.rend(); ++each) {
        each->give(engine, *micro_batch, first_round);
      }
    }
    if (engine.step().boundary) return;
  }
}

bool is_rounded(const ConstView& weights, const std::vector<float>& master) {
  return std::ranges::equal(weights.as<BFloat16>(), master, [](BFloat16 narrow, float wide) {
    return narrow.bits == BFloat16(wide).bits;
  });
}

Doubles mean_gradient(const TrialTensor& tensor, int step) {
  Doubles mean(tensor.shape.elements());
  const std::int64_t first = std::int64_t{step} * Trial::kMicroBatches;
  for (auto k = first; k < first + (tensor.local ? 1 : Trial::kMicroBatches); ++k) {
    if (!gets_gradient(tensor, k)) continue;
    const Doubles gradient = made_up(tensor, k);
    for (std::size_t i = 0; i < mean.size(); ++i) mean[i] += gradient[i];
  }
  for (double& value : mean) value /= Trial::kMicroBatches;  // Last, so that a zero sum stays zero.
  return mean;
}

Recipe recipe_for(const Trial& trial, const TrialTensor& tensor, int step) {
  Recipe recipe = trial.recipe;
  if (recipe.type == "Muon" && tensor.left_to_adam) {
    recipe = {"AdamW", trial.adam_lr, recipe.weight_decay, 0.9, 0.95, 1e-10};
  }
  const bool from_loop = trial.later_lr && step > 0;
  recipe.lr *= from_loop ? *trial.later_lr / trial.recipe.lr : trial.schedule[step];
  recipe.lr *= tensor.group.lr_scale;
  recipe.weight_decay = tensor.group.weight_decay.value_or(recipe.weight_decay);
  return recipe;
}

}  // namespace

Masters Trial::run(int ranks, int stage, int tensor_ranks) const {
  const Config config = config_of(*this, stage, tensor_ranks);
  Masters masters;
  std::mutex mutex;
  World::run_threads(ranks, [&](World& world) {
    Model model;
    std::vector<Held> held;
    for (const TrialTensor& tensor : tensors) {
      // The last rank that is never idle for a whole step.
      if (tensor.local && world.rank() != std::min(ranks, kMicroBatches) - 1) continue;
      held.emplace_back(tensor, world.rank() % tensor_ranks, tensor_ranks).declare(model);
    }
    Engine engine(world, config, model, {.log = [](LogLevel, std::string_view) {}});
    if (!checkpoints.empty()) Checkpoints(engine, checkpoints).resume();
    while (engine.progress().steps < stop_after) {
      train_a_step(engine, held);
      if (later_lr) engine.set_learning_rate(*later_lr);
    }
    if (!checkpoints.empty()) Checkpoints(engine, checkpoints).save();

    for (const Held& each : held) {
      std::vector<float> master(each.places.size());
      engine.read(each.parameter, Field::master, master);
      if (stage < 3 && !is_rounded(engine.weights(each.parameter), master)) {
        throw Error("the weights of '" + each.tensor.name + "' are not its rounded master");
      }
      const std::lock_guard lock(mutex);
      Doubles& whole = masters[each.tensor.name];
      whole.resize(each.tensor.shape.elements());
      for (std::size_t i = 0; i < master.size(); ++i) whole[each.places[i]] = master[i];
    }
  });
  return masters;
}

Masters Trial::expected() const {
  std::vector<ReferenceTensor> states;
  states.reserve(tensors.size());
  for (const TrialTensor& tensor : tensors) {
    const auto extents = tensor.shape.extents();
    states.push_back({initial_values(tensor), {extents.begin(), extents.end()}});
  }
  for (int step = 0; step < kSteps; ++step) {
    double squares = 0;
    for (const TrialTensor& each : tensors)
      squares += std::pow(norm_of(mean_gradient(each, step)), 2);
    const double clip = std::min(1.0, kTrialClip / (std::sqrt(squares) + 1e-6));
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      if (!gets_gradient(tensors[i], std::int64_t{step} * kMicroBatches)) continue;
      Doubles gradient = mean_gradient(tensors[i], step);
      for (double& value : gradient) value *= clip;
      states[i].update(recipe_for(*this, tensors[i], step), gradient);
    }
  }
  Masters masters;
  for (std::size_t i = 0; i < tensors.size(); ++i) masters[tensors[i].name] = states[i].p;
  return masters;
}

double Trial::error_of(const Masters& masters, const Masters& expected) const {
  const auto distance = [](Doubles a, const Doubles& b) {
    for (std::size_t i = 0; i < a.size(); ++i) a[i] -= b.at(i);
    return norm_of(a);
  };
  double worst = 0;
  for (const TrialTensor& tensor : tensors) {
    const Doubles& right = expected.at(tensor.name);
    if (right.empty()) continue;
    const double error =
        distance(right, masters.at(tensor.name)) / distance(right, initial_values(tensor));
    worst = std::isnan(error) ? HUGE_VAL : std::max(worst, error);
  }
  return worst;
}

}  // namespace zerort::test
