#include "tests/torch/runs.hpp"

namespace zerort::test {
namespace {

TEST_CASE("touching a stage-3 weight outside its unit is an error that names it") {
  Stack net;
  const Recipe recipe{.ranks = 1};
  TorchTrainer trainer = recipe.trainer(lone_rank(), net);
  const Tensor& weight = net.second->weight;
  const Tensor x = noise({kRows, kWidth}, 1);
  const std::string expected = "'second.weight' is sharded at stage 3, and was used outside";

  CHECK_HAS(any_error_of([&] { (void)x.mm(weight); }), expected);
  CHECK_HAS(any_error_of([&] { (void)weight.sum(); }), expected);
  CHECK_HAS(any_error_of([&] { (void)weight.clone(); }), expected);
  CHECK_HAS(any_error_of([&] { (void)weight[1][2].item<float>(); }), expected);
  CHECK_HAS(any_error_of([&] { (void)weight.data_ptr(); }), expected);
  CHECK_HAS(any_error_of([&] { (void)at::embedding(weight, at::arange(2)); }), expected);

  SECTION("also through a view that has outlived the scope") {
    Tensor view;
    {
      const torch::NoGradGuard no_gradients;
      const auto scope = net.second->gather();
      view = weight.t();
      CHECK(view.t().equal(Stack().second->weight));
    }
    CHECK_HAS(any_error_of([&] { (void)x.mm(view); }), expected);
  }
  SECTION("also from within another unit") {
    const torch::NoGradGuard no_gradients;
    const auto scope = net.first->gather();
    CHECK_HAS(any_error_of([&] { (void)x.mm(weight); }), expected);
  }
  run_steps(trainer, net, recipe.steps);
  CHECK(distance(masters_of(trainer, net), train_plain(make_net<Stack>, recipe).tensors) < 1e-5);
}

TEST_CASE("loss.backward() is an error, at every stage") {
  Stack net;
  TorchTrainer trainer = Recipe{.stage = GENERATE(0, 3)}.trainer(lone_rank(), net);
  CHECK_HAS(any_error_of([&] { loss_of(net, 0).backward(); }),
            "got a gradient from loss.backward()");
}

TEST_CASE("a loss that cannot be differentiated is refused, and training goes on") {
  Stack net;
  TorchTrainer trainer = Recipe{.micro_batches = 1}.trainer(lone_rank(), net);
  const Tensor loss = loss_of(net, 0);
  CHECK_HAS(error_of<InputError>([&] { trainer.backward(loss.expand({3})); }), "shape [3]");
  CHECK_HAS(error_of<InputError>([&] { trainer.backward(loss.detach()); }), "NoGradGuard");
  trainer.backward(loss);
  CHECK(trainer.step().grad_norm ==
        Approx(train_plain(make_net<Stack>, {.micro_batches = 1, .steps = 1}).last.grad_norm));
}

TEST_CASE("a loop that goes on to the next forward and backward pass with no step() is refused") {
  Stack net;
  TorchTrainer trainer = Recipe{.stage = GENERATE(1, 3)}.trainer(lone_rank(), net);
  trainer.backward(loss_of(net, 0));
  CHECK_HAS(error_of<InputError>([&] { trainer.backward(loss_of(net, 1)); }),
            "was given a second gradient");
}

TEST_CASE("a backward pass that is refused for one trainer fails the others' steps too") {
  Stack other_net;
  Stack net;
  const Recipe recipe{.stage = GENERATE(1, 3), .micro_batches = 1};
  TorchTrainer other = recipe.trainer(lone_rank(), other_net);
  TorchTrainer trainer = recipe.trainer(lone_rank(), net);
  trainer.backward(loss_of(net, 0));
  error_of<InputError>(
      [&] { backward(loss_of(other_net, 1) + loss_of(net, 1), {other, trainer}); });
  CHECK_HAS(error_of<InputError>([&] { other.step(); }), "was given a second gradient");
}

TEST_CASE("a tensor from elsewhere cannot be frozen") {
  Stack net;
  TorchTrainer trainer = Recipe().trainer(lone_rank(), net);
  CHECK_HAS(error_of<InputError>([&] { trainer.freeze({at::ones({3})}); }),
            "no parameter of this trainer's module");
}

TEST_CASE("a graph from before an update is refused") {
  Stack net;
  TorchTrainer trainer = Recipe{.stage = 2}.trainer(lone_rank(), net);
  const Tensor stale = loss_of(net, 0);
  run_steps(trainer, net, 1);
  CHECK_HAS(any_error_of([&] { trainer.backward(stale); }), "modified by an inplace operation");
}

TEST_CASE("changing a weight behind the engine's back is an error that names it") {
  Stack net;
  TorchTrainer trainer = Recipe{.stage = 2}.trainer(lone_rank(), net);
  SECTION("in place") {
    net.third->bias.detach().zero_();
    CHECK_HAS(error_of<InputError>([&] { trainer.backward(loss_of(net, 0)); }),
              "'third.bias' was modified in place");
  }
  SECTION("by a cast") {
    net.third->to(at::kDouble);
    CHECK_HAS(error_of<InputError>([&] { trainer.backward(loss_of(net, 0)); }),
              "'third.weight' no longer holds the engine's weights");
  }
}

TEST_CASE("freezing or unfreezing a parameter later is an error that names it") {
  Lora net;
  TorchTrainer trainer = Recipe{.stage = GENERATE(1, 3)}.trainer(lone_rank(), net);
  SECTION("freezing") {
    net.upper->down.set_requires_grad(false);
    CHECK_HAS(error_of<InputError>([&] { trainer.backward(loss_of(net, 0)); }),
              "'upper.down' was frozen after");
  }
  SECTION("unfreezing, even with no gradient") {
    net.last->bias.set_requires_grad(true);
    CHECK_HAS(error_of<InputError>([&] { trainer.backward({}); }),
              "'last.bias' was unfrozen after");
  }
}

TEST_CASE("ranks whose buffers differ all get an error that names one") {
  const bool missing = GENERATE(false, true);
  std::string errors[2];
  World::run_threads(2, [&](World& world) {
    Normed net;
    if (world.rank() == 1 || !missing) {
      net.last->register_buffer("table", at::zeros({2 + world.rank()}));
    }
    errors[world.rank()] = error_of<InputError>([&] { (void)Recipe{}.trainer(world, net); });
  });
  for (const std::string& error : errors) CHECK_HAS(error, "'last.table' [3] Float");
}

TEST_CASE("a module that cannot be trained is refused, and left as it was") {
  Normed net;
  const auto refusal = [&](const Recipe& recipe = {.type = "bf16"}) {
    return error_of<InputError>([&] { (void)recipe.trainer(lone_rank(), net); });
  };
  SECTION("a parameter of a type that the engine lacks") {
    net.last->register_parameter("counts", at::zeros({2}, at::kShort), false);
    CHECK_HAS(refusal(), "'last.counts' has the type Short");
  }
  SECTION("FP64 among other types") {
    net.last->register_parameter("wide", at::zeros({2}, at::kDouble));
    CHECK_HAS(refusal(), "'last.wide' has the type fp64");
  }
  SECTION("weights that are tied by their memory alone") {
    net.last->register_parameter("twin", net.first->weight.detach());
    CHECK_HAS(refusal(), "'first.weight' and 'last.twin' are two tensors on the same memory");
  }
  SECTION("an error from the engine") {
    const auto configure = [](TorchParameter& parameter) {
      parameter.options.init = [](std::span<float>) { throw InputError("no such file"); };
    };
    CHECK_HAS(refusal({.type = "bf16", .options = {configure}}), "no such file");
  }
  SECTION("a GPU that LibTorch does not have") {
    if (at::hasCUDA()) return;
    CHECK_HAS(refusal({.options = {.engine = {.device = DeviceKind::cuda}}}), "LibTorch");
  }
  CHECK(net.norm->mean.scalar_type() == at::kFloat);
  CHECK(distance(tensors_of(Normed()), tensors_of(net)) == 0);
  loss_of(net, 0).backward();
  CHECK(net.first->weight.grad().defined());
}

TEST_CASE("a module has one trainer at a time, and a trainer knows its names") {
  Stack net;
  TorchTrainer trainer = Recipe{}.trainer(lone_rank(), net);
  CHECK_HAS(error_of<InputError>([&] { (void)Recipe{}.trainer(lone_rank(), net); }),
            "already belongs to a TorchTrainer");
  CHECK_HAS(error_of<InputError>([&] { (void)trainer.parameter("fourth.bias"); }), "'fourth.bias'");
  Module empty;
  CHECK_HAS(error_of<InputError>([&] { (void)Recipe{}.trainer(lone_rank(), empty); }),
            "no parameters");
}

TEST_CASE("a module outlives its trainer with the weights that were not sharded") {
  const Recipe recipe{.stage = GENERATE(2, 3)};
  Stack net;
  Tensors masters;
  {
    TorchTrainer trainer = recipe.trainer(lone_rank(), net);
    run_steps(trainer, net, 2);
    masters = masters_of(trainer, net);
  }
  CHECK(net.gain.equal(masters.at("gain")));
  if (recipe.stage == 3) {
    CHECK_HAS(any_error_of([&] { loss_of(net, 0); }), "has gone with its TorchTrainer");
  } else {
    CHECK(distance(tensors_of(net), masters) == 0);
    loss_of(net, 0).backward();
    CHECK(net.gain.grad().defined());
  }
}

TEST_CASE("stage 3 warns of a module with no units") {
  Module plain;
  plain.register_parameter("weight", at::ones({3}));
  std::string log;
  const auto keep = [&](LogLevel, std::string_view line) { log += line; };
  (void)Recipe{.options = {.engine = {.log = keep}}}.trainer(lone_rank(), plain);
  CHECK_HAS(log, "no submodule is a TorchUnit");
}

TEST_CASE("ranks that run different units get an error that names both") {
  const auto run = [] {
    World::run_threads(2, [](World& world) {
      Stack net;
      TorchTrainer trainer = Recipe{}.trainer(world, net);
      const auto& unit = world.rank() == 0 ? net.first : net.third;
      trainer.backward(unit->forward(noise({kRows, kWidth}, 1)).sum());
      trainer.step();
    });
  };
  const std::string message = error_of<CommunicationError>(run);
  CHECK_HAS(message, "'first'");
  CHECK_HAS(message, "'third'");
}

TEST_CASE("view_of() gives a tensor to the world's collectives") {
  const Tensor values[] = {at::full({2, 3}, 1.0), at::full({2, 3}, 2.0)};
  World::run_threads(2, [&](World& world) { world.all_reduce(view_of(values[world.rank()])); });
  CHECK(values[0].equal(at::full({2, 3}, 3.0)));
  CHECK_HAS(error_of<InputError>([&] { view_of(values[0].t()); }), "contiguous");
  CHECK_HAS(error_of<InputError>([&] { view_of(values[0].gt(0)); }), "Bool");
}

}  // namespace
}  // namespace zerort::test
