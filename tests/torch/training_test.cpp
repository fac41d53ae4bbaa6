#include <atomic>

#include "tests/torch/runs.hpp"

namespace zerort::test {
namespace {

void check_matches_adamw(const MakeNet& make, Recipe recipe = {}, bool zeros_if_unused = true) {
  const Outcome expected = train_plain(make, recipe, zeros_if_unused);
  REQUIRE(distance(expected.tensors, tensors_of(*make())) > 0.01);
  for (const int stage : {0, 1, 2, 3}) {
    CAPTURE(stage);
    recipe.stage = stage;
    const Outcome found = train_sharded(make, recipe);
    CHECK(distance(found.masters, expected.tensors) < 1e-5);
    CHECK(distance(found.masters, found.tensors) == 0);
    // Adam would hide a wrong scale.
    CHECK(found.last.grad_norm == Approx(expected.last.grad_norm).epsilon(1e-5));
  }
}

TEST_CASE("a module on two ranks matches torch::optim::AdamW at each stage") {
  check_matches_adamw(make_net<Stack>);
}

TEST_CASE("a tied weight, and a unit that runs twice, get the sum over their uses") {
  check_matches_adamw(make_net<Tied>);
}

TEST_CASE("LoRA trains through frozen units, and leaves them as they were") {
  check_matches_adamw(make_net<Lora>);
  const Tensors before = tensors_of(*make_net<Lora>());
  const Tensors after = train_sharded(make_net<Lora>, {}).tensors;
  for (const char* name : {"first.weight", "lower.base.weight", "last.bias"}) {
    CHECK(after.at(name).equal(before.at(name)));
  }
}

TEST_CASE("ranks may use different parameters, and an unused one is updated with zeros") {
  check_matches_adamw(make_net<Experts>);
}

TEST_CASE("skip_if_unused leaves a parameter alone, as PyTorch's optimizers do") {
  const auto skip = [](TorchParameter& parameter) { parameter.options.skip_if_unused = true; };
  check_matches_adamw(make_net<Experts>, {.options = {skip}}, /*zeros_if_unused=*/false);
}

TEST_CASE("an idle rank runs the same loop, and its loss is ignored") {
  check_matches_adamw(make_net<Tied>, {.micro_batches = 3});
}

TEST_CASE("a rank that skips its micro-batch is left out of the average") {
  const int stage = GENERATE(0, 1, 2, 3);
  Config config = Config::parse(R"({
    "train_batch_size": 8, "train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0,
    "optimizer": {"type": "SGD", "params": {"lr": 1}},
    "zero_optimization": {"stage3_param_persistence_threshold": 0}})");
  config.set("zero_optimization.stage", std::to_string(stage));
  Tensor found[2];
  World::run_threads(2, [&](World& world) {
    Dense net(at::zeros({2, 2}), at::zeros({2}), true);
    TorchTrainer trainer(world, config, net,
                         {.engine = {.log = [](LogLevel, std::string_view) {}}});
    for (const bool last : {false, true}) {
      if (trainer.engine().micro_batch() >= 3) trainer.engine().skip_micro_batch();
      trainer.backward(net.forward(at::ones({1, 2})).sum());
      trainer.step({.force_boundary = last});
    }
    found[world.rank()] = masters_of(trainer, net).at("weight");
  });
  for (const Tensor& weight : found) CHECK(weight.equal(at::full({2, 2}, -1.0)));
}

TEST_CASE("BatchNorm trains, and its statistics are the rank's own") {
  check_matches_adamw(make_net<Normed>);
  const Recipe alone{.ranks = 1};
  CHECK(distance(train_sharded(make_net<Normed>, alone).tensors,
                 train_plain(make_net<Normed>, alone).tensors) < 1e-5);
}

TEST_CASE("every rank starts from rank 0's buffers, except in a rank-local module") {
  const auto configure = [](TorchParameter& parameter) {
    if (parameter.name.starts_with("expert")) parameter.options.placement = Placement::rank_local;
  };
  const Recipe recipe{.type = GENERATE("fp32", "bf16"), .options = {configure}};
  Tensors found[2];
  World::run_threads(2, [&](World& world) {
    const int rank = world.rank();
    Normed net;
    net.norm->mean.fill_(3 + rank);
    net.norm->batches.fill_(5 + rank);
    net.norm->mask.fill_(rank == 0);
    net.register_buffer("empty", at::zeros({0}));
    net.dense("expert", 7)
        ->register_module("tally", std::make_shared<Module>())
        ->register_buffer("counts", at::full({1 + rank}, 7 + rank));
    TorchTrainer trainer = recipe.trainer(world, net);
    const auto scope = trainer.gather_all();
    found[rank] = tensors_of(net);
  });
  for (const int rank : {0, 1}) {
    CHECK(found[rank].at("norm.running_mean").equal(at::full({kWidth}, 3.0)));
    CHECK(found[rank].at("norm.num_batches_tracked").item<float>() == 5);
    CHECK(found[rank].at("norm.mask").equal(at::ones({kWidth})));
    CHECK(found[rank].at("expert.tally.counts").equal(at::full({1 + rank}, 7.0 + rank)));
  }
}

TEST_CASE("in BF16, stages 2 and 3 give the same bits, on any number of ranks") {
  for (const MakeNet make :
       {make_net<Stack>, make_net<Tied>, make_net<Lora>, make_net<Experts>, make_net<Normed>}) {
    const Tensors expected = train_sharded(make, {.stage = 2, .type = "bf16"}).masters;
    CHECK(distance(train_sharded(make, {.type = "bf16"}).masters, expected) == 0);
    CHECK(distance(train_sharded(make, {.ranks = 3, .type = "bf16"}).masters, expected) == 0);
    CHECK(distance(expected, tensors_of(*make())) > 0.01);
  }
}

TEST_CASE("the FP16 loss scale is applied and taken out again") {
  const Recipe recipe{.steps = 1, .type = "fp16"};
  const StepResult found = train_sharded(make_net<Stack>, recipe).last;
  CHECK_FALSE(found.skipped);
  CHECK(found.grad_norm ==
        Approx(train_plain(make_net<Stack>, recipe).last.grad_norm).epsilon(0.01));
}

TEST_CASE("FP32 norms sit beside BF16 matrices, by the module's own types or by choice") {
  const bool by_choice = GENERATE(false, true);
  Recipe recipe{.steps = 1, .type = "bf16"};
  const double expected = train_plain(make_net<Normed>, recipe).last.grad_norm;
  if (by_choice) {
    recipe.options.configure = [](TorchParameter& parameter) {
      if (parameter.name.starts_with("norm.")) parameter.options.type = DType::f32;
    };
  }
  Normed nets[2];
  double found[2] = {};
  World::run_threads(2, [&](World& world) {
    Normed& net = nets[world.rank()];
    if (!by_choice) {
      net.first->to(at::kBFloat16);
      net.last->to(at::kBFloat16);
    }
    TorchTrainer trainer = recipe.trainer(world, net);
    found[world.rank()] = run_steps(trainer, net, 1).grad_norm;
  });
  CHECK(nets[1].first->weight.scalar_type() == at::kBFloat16);
  CHECK(nets[1].norm->weight.scalar_type() == at::kFloat);
  CHECK(nets[1].norm->mean.scalar_type() == at::kFloat);
  CHECK(found[1] == Approx(expected).epsilon(0.03));
}

TEST_CASE("a group's rate and decay reach its parameters") {
  const auto configure = [](TorchParameter& parameter) {
    if (parameter.name.ends_with("bias")) parameter.group.lr_scale = 0;
    if (parameter.name == "rare.weight") parameter.group.weight_decay = 2;
  };
  const Tensors before = tensors_of(*make_net<Experts>());
  const Tensors after =
      train_sharded(make_net<Experts>,
                    {.ranks = 1, .micro_batches = 1, .steps = 1, .options = {configure}})
          .masters;
  CHECK(after.at("trunk.bias").equal(before.at("trunk.bias")));
  // These two had no gradient, so only the decay has moved them.
  CHECK(after.at("rare.weight").allclose(before.at("rare.weight") * (1 - 0.01 * 2)));
  CHECK(after.at("odd.weight").allclose(before.at("odd.weight") * (1 - 0.01 * 0.1)));
}

TEST_CASE("gradients and gathered weights exist a few units at a time, and .grad stays empty") {
  const Recipe recipe{.stage = GENERATE(2, 3)};
  MemoryReport reports[2];
  std::atomic<int> grads = 0;
  World::run_threads(2, [&](World& world) {
    Deep net;
    TorchTrainer trainer = recipe.trainer(world, net);
    trainer.backward(loss_of(net, 0));
    for (const Tensor& tensor : net.parameters()) grads += tensor.grad().defined() ? 1 : 0;
    trainer.step();
    reports[world.rank()] = trainer.engine().memory();
  });
  CHECK(grads == 0);
  CHECK(reports[0].live_gradients.peak_bytes >= kUnitBytes - kWidth * std::int64_t{sizeof(float)});
  CHECK(reports[0].live_gradients.peak_bytes <= 4 * kUnitBytes);
  CHECK(reports[0].gathered_weights.peak_bytes <= 3 * kUnitBytes);
}

/// Matrices outside every unit, registered against the order of their use, with a unit after every
/// fourth. Odd micro-batches use the last of them first, and leave out two others.
struct Unmarked : Net {
  static constexpr int kLayers = 24;

  explicit Unmarked(bool with_units = true) {
    for (int layer = 0; layer < kLayers; ++layer) {
      matrices.push_back(noise({kWidth, kWidth}, 50 + layer) * 0.25);
      if (with_units && layer % 4 == 3) units[layer] = dense(c10::str("unit", layer), layer);
    }
    for (int turn = 0; turn < kLayers; ++turn) {
      const int layer = with_units ? kLayers - 1 - turn : turn;
      register_parameter(c10::str("matrix", layer), matrices[layer]);
    }
  }

  Tensor forward(const Tensor& x, std::int64_t number) override {
    const bool odd = number % 2 == 1;
    Tensor y = x.to(matrices[0].scalar_type());
    if (odd && !units.empty()) y = y.mm(matrices.back());
    for (int layer = 0; layer < kLayers; ++layer) {
      if (!odd || layer % 10 != 5) y = y + y.mm(matrices[layer]).tanh() * 0.25;
      if (units.contains(layer)) y = y + units[layer]->forward(y);
    }
    return y;
  }

  std::vector<Tensor> matrices;
  std::map<int, std::shared_ptr<Dense>> units;
};

TEST_CASE("ranks may use the parameters outside every unit in different places, or not at all") {
  check_matches_adamw(make_net<Unmarked>, {.micro_batches = 3, .steps = 2});
  const Tensors expected = train_sharded(make_net<Unmarked>, {.stage = 2, .steps = 2}).masters;
  for (const char* overlap : {"false", "true"}) {
    const Recipe recipe{
        .ranks = 3, .steps = 2, .keys = {{"zero_optimization.overlap_comm", overlap}}};
    CHECK(distance(train_sharded(make_net<Unmarked>, recipe).masters, expected) == 0);
  }
}

TEST_CASE("at stage 3, gradients outside every unit are released as the backward pass goes") {
  const bool with_units = GENERATE(true, false);
  MemoryReport reports[2];
  World::run_threads(2, [&](World& world) {
    Unmarked net(with_units);
    TorchTrainer trainer = Recipe{}.trainer(world, net);
    trainer.backward(loss_of(net, world.rank()));
    reports[world.rank()] = trainer.engine().memory();
    trainer.step();
  });
  constexpr std::int64_t kMatrixBytes = kWidth * kWidth * sizeof(float);
  for (const MemoryReport& report : reports) {
    CHECK(report.live_gradients.current_bytes == 0);
    CHECK(report.live_gradients.peak_bytes >= kMatrixBytes);
    CHECK(report.live_gradients.peak_bytes <= 8 * kMatrixBytes);
  }
}

TEST_CASE("evaluating, and sampling on one rank alone, leave the training as it was") {
  const Recipe recipe;
  const Tensors expected = train_sharded(make_net<Stack>, recipe).masters;
  Tensors found[2];
  double together = 0;
  double alone = 1;
  World::run_threads(2, [&](World& world) {
    Stack net;
    TorchTrainer trainer = recipe.trainer(world, net);
    run_steps(trainer, net, 2);
    {
      const torch::NoGradGuard no_gradients;
      const auto loss = loss_of(net, 7).item<double>();
      if (world.rank() == 0) together = loss;
    }
    {
      const auto scope = trainer.gather_all();
      if (world.rank() == 1) alone = loss_of(net, 7).item<double>();
    }
    run_steps(trainer, net, recipe.steps);
    found[world.rank()] = masters_of(trainer, net);
  });
  CHECK(alone == together);
  CHECK(distance(found[0], expected) == 0);
}

TEST_CASE("backward() may be called while a unit's scope is still open") {
  const Recipe recipe;
  Tensors found[2];
  World::run_threads(2, [&](World& world) {
    Stack net;
    TorchTrainer trainer = recipe.trainer(world, net);
    while (trainer.engine().progress().steps < recipe.steps) {
      const auto scope = net.second->gather();
      trainer.backward(loss_of(net, *trainer.engine().micro_batch()));
      trainer.step();
    }
    found[world.rank()] = masters_of(trainer, net);
  });
  CHECK(distance(found[0], train_plain(make_net<Stack>, recipe).tensors) < 1e-5);
}

}  // namespace
}  // namespace zerort::test
