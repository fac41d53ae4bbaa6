// A module that changes after its trainer was made.
#include <thread>

#include "tests/support/scratch.hpp"
#include "tests/torch/runs.hpp"

namespace zerort::test {
namespace {

struct Counting : Stack {
  Tensor& count = register_buffer("count", at::zeros({2, 2}));
};

Recipe at_each_stage() { return {.stage = GENERATE(0, 1, 2, 3), .micro_batches = 1, .steps = 2}; }

TEST_CASE("a checkpoint follows a buffer that is replaced") {
  using Change = void (*)(Tensor&);
  const Change changes[] = {
      [](Tensor& count) { count.set_data(count + 1); },
      [](Tensor& count) { count = count + 1; },
      [](Tensor& count) { count = (count + 1).to(at::kDouble); },
      [](Tensor& count) { count = count.max().add(1).expand({3, 5}); },
  };
  const Change change = changes[GENERATE(0, 1, 2, 3)];
  const Recipe recipe{.stage = GENERATE(0, 1, 2, 3)};
  const Scratch scratch;
  Tensor found[2];
  World::run_threads(2, [&](World& world) {
    Counting net;
    TorchTrainer trainer = recipe.trainer(world, net);
    for (int times = 0; times < 3; ++times) change(net.count);
    Checkpoints(trainer.engine(), scratch.path()).save();
    change(net.count);
    load_checkpoint(trainer.engine(), scratch.path());
    found[world.rank()] = net.count;
  });
  for (const Tensor& count : found) CHECK(count.eq(3).all().item<bool>());
}

TEST_CASE("a buffer that cannot be saved or loaded as it now is, is refused by name") {
  const Scratch scratch;
  Counting net;
  TorchTrainer trainer = at_each_stage().trainer(lone_rank(), net);
  Checkpoints(trainer.engine(), scratch.path()).save();
  net.count = GENERATE(false, true) ? net.count.to_sparse() : at::zeros({5});
  CHECK_HAS(any_error_of([&] { load_checkpoint(trainer.engine(), scratch.path()); }), "count");
}

TEST_CASE("a parameter that is added or replaced later is refused by name") {
  Stack net;
  TorchTrainer trainer = at_each_stage().trainer(lone_rank(), net);
  std::string expected;
  SECTION("added") {
    net.register_parameter("late", at::ones({2}));
    expected = "'late' was registered after";
  }
  SECTION("in a new submodule") {
    net.first->register_module("late", std::make_shared<Dense>(4));
    expected = "'first.late.weight' was registered after";
  }
  SECTION("in a submodule that takes another's place") {
    net.third = net.replace_module("third", std::make_shared<Dense>(4, GENERATE(false, true)));
    expected = "'third.weight' was replaced after";
  }
  CHECK_HAS(error_of<InputError>([&] { trainer.backward(loss_of(net, 0)); }), expected);
  CHECK_HAS(error_of<InputError>([&] { trainer.step(); }), expected);
}

TEST_CASE("a buffer or a frozen parameter that is added later is named once, and stops a save") {
  Recipe recipe = at_each_stage();
  std::vector<std::string> warnings;
  recipe.options = keeping(warnings);
  Counting net;
  TorchTrainer trainer = recipe.trainer(lone_rank(), net);
  GENERATE(false, true) ? net.first->register_buffer("late", at::ones({2}))
                        : net.first->register_parameter("late", at::ones({2}), false);
  run_steps(trainer, net, 2);
  REQUIRE(warnings.size() == 1);
  CHECK_HAS(warnings[0], "'first.late' was registered after");
  const Scratch scratch;
  CHECK_HAS(error_of<InputError>([&] { Checkpoints(trainer.engine(), scratch.path()).save(); }),
            "'first.late' was registered after");
}

TEST_CASE("changes that lose nothing are let through") {
  Recipe recipe = at_each_stage();
  std::vector<std::string> warnings;
  recipe.options = keeping(warnings);
  auto net = std::make_shared<Counting>();
  int hooked = 0;
  net->gain.register_hook([&](const Tensor&) { ++hooked; });
  TorchTrainer trainer = recipe.trainer(lone_rank(), *net);
  net->register_module("stateless", std::make_shared<Module>());
  net->register_module("again", net->first);
  net->unregister_module("second");
  run_steps(trainer, *net, recipe.steps);
  CHECK(net->gain.allclose(train_plain(make_net<Stack>, recipe).tensors.at("gain"), 0, 1e-5));
  CHECK(hooked == recipe.steps);

  net.reset();
  const Scratch scratch;
  export_weights(trainer.engine(), scratch / "model.safetensors");
  CHECK(warnings.empty());
}

TEST_CASE("the module that a trainer was given may be moved or destroyed") {
  const Recipe recipe = at_each_stage();
  Counting net;
  auto whole = std::make_unique<Module>(net);  // It shares the tensors and the submodules.
  TorchTrainer trainer = recipe.trainer(lone_rank(), *whole);
  const Module moved = std::move(*whole);
  run_steps(trainer, net, 1);
  whole.reset();
  const auto successor = std::make_unique<Module>(*net.first);  // Likely in its memory.
  run_steps(trainer, net, recipe.steps);
  CHECK(net.gain.allclose(train_plain(make_net<Stack>, recipe).tensors.at("gain"), 0, 1e-5));
  const Scratch scratch;
  CHECK_NOTHROW(Checkpoints(trainer.engine(), scratch.path()).save());
}

TEST_CASE("a view of a weight that is older than the trainer is refused by name") {
  Recipe recipe = at_each_stage();
  recipe.type = GENERATE("fp32", "bf16");
  Stack net;
  const Tensor& weight = net.second->weight;
  const Tensor views[] = {weight.t(), weight[1], weight.detach(), weight.data()};
  const Tensor copy = weight.detach().clone();
  TorchTrainer trainer = recipe.trainer(lone_rank(), net);
  for (const Tensor& view : views) {
    CHECK_HAS(any_error_of([&] { (void)view.sum(); }), "this view of 'second.weight' is older");
  }
  CHECK(copy.equal(Stack().second->weight));
}

TEST_CASE("a weight's older detach() or data() is good until the first update") {
  Recipe recipe = at_each_stage();
  recipe.type = GENERATE("fp32", "bf16");
  Stack net;
  const Tensor aliases[] = {net.second->weight.detach(), net.second->weight.data()};
  TorchTrainer trainer = recipe.trainer(lone_rank(), net);
  for (const Tensor& alias : aliases) CHECK(alias.equal(Stack().second->weight));
  run_steps(trainer, net, 1);
  for (const Tensor& alias : aliases) {
    CHECK_HAS(any_error_of([&] { (void)alias.sum(); }), "this view of 'second.weight' is older");
  }
}

TEST_CASE("a frozen weight's older view is good for as long as it has the weight's values") {
  Recipe recipe = at_each_stage();
  const bool initialised = GENERATE(false, true);
  recipe.options.configure = [&](TorchParameter& parameter) {
    if (initialised && parameter.name == "first.bias") parameter.options.init = nullptr;
  };
  Lora net;
  const Tensor view = net.first->bias.view({2, -1});
  TorchTrainer trainer = recipe.trainer(lone_rank(), net);
  run_steps(trainer, net, 1);
  if (!initialised) {
    CHECK(view.flatten().equal(Lora().first->bias));
    trainer.engine().write(trainer.parameter("first.bias"), Field::master,
                           std::vector<float>(kWidth));
    run_steps(trainer, net, 2);
  }
  CHECK_HAS(any_error_of([&] { (void)view.sum(); }), "this view of 'first.bias' is older");
}

TEST_CASE("a larger tensor that a weight was part of stays readable, with a warning") {
  const Tensor table = at::ones({4, 2});
  Dense net(table.narrow(0, 0, 2), at::ones({2}), true);
  std::vector<std::string> warnings;
  const TorchTrainer trainer = Recipe{.options = keeping(warnings)}.trainer(lone_rank(), net);
  CHECK(table.sum().item<float>() == 8);
  REQUIRE(warnings.size() == 1);
  CHECK_HAS(warnings[0], "'weight' was part of a larger tensor");
}

TEST_CASE("weights that change between a forward pass and its backward pass are an error") {
  const Scratch scratch;
  Lora net;
  TorchTrainer trainer = at_each_stage().trainer(lone_rank(), net);
  Engine& engine = trainer.engine();
  Checkpoints(engine, scratch.path()).save();
  const auto write = [&](const std::string& name, std::size_t count) {
    engine.write(trainer.parameter(name), Field::master, std::vector(count, 0.5F));
  };
  const std::function<void()> changes[] = {
      [&] { write("upper.up", 2 * kWidth); },
      [&] { write("last.weight", kWidth * kWidth); },
      [&] { load_weights(engine, scratch.path()); },
      [&] { load_checkpoint(engine, scratch.path()); },
      [&] { engine.apply(); },
  };
  const int which = GENERATE(0, 1, 2, 3, 4);
  CAPTURE(which);
  if (which == 4) {
    trainer.backward(loss_of(net, 0));
    REQUIRE(engine.finish_gradients());
  }
  const Tensor stale = loss_of(net, 1);
  changes[which]();
  const auto refusal = [&](const Tensor& loss) {
    return thrown_by([&] { trainer.backward(loss); });
  };

  SECTION("at once") { CHECK_HAS(refusal(stale), "modified by an inplace operation"); }
  SECTION("after another forward pass") {
    const Tensor fresh = loss_of(net, 2);
    CHECK_HAS(refusal(GENERATE(false, true) ? stale + fresh : stale), "modified by an inplace");
  }
  SECTION("but not for a forward pass that follows the change") {
    CHECK(refusal(loss_of(net, 2)).empty());
    CHECK(trainer.step().grad_norm > 0);
  }
}

TEST_CASE("the same holds for a module of one operation and no unit, as in LibTorch alone") {
  Module net;
  const Tensor weight = net.register_parameter("weight", at::full({1}, 3.0));
  const Tensor plain = weight * weight;
  weight.detach().fill_(2);
  const std::string expected = "modified by an inplace operation";
  CHECK_HAS(any_error_of([&] { plain.backward(); }), expected);

  TorchTrainer trainer = at_each_stage().trainer(lone_rank(), net);
  const Tensor stale = weight * weight;
  trainer.engine().write(trainer.parameter("weight"), Field::master, std::vector{5.0F});
  CHECK_HAS(any_error_of([&] { trainer.backward(stale); }), expected);
  CHECK_HAS(error_of<InputError>([&] { trainer.step(); }), expected);
  trainer.backward(weight * weight);
  CHECK(trainer.step().grad_norm == 10);
}

TEST_CASE("steps on the engine itself, each from a new thread, are not taken for such a change") {
  Recipe recipe = at_each_stage();
  recipe.steps = 3;
  Tied net;
  TorchTrainer trainer = recipe.trainer(lone_rank(), net);
  std::string errors;
  for (int step = 0; step < recipe.steps; ++step) {
    std::thread([&] { errors += thrown_by([&] { trainer.backward(loss_of(net, step)); }); }).join();
    trainer.engine().step();
  }
  CHECK(errors.empty());
  CHECK(distance(masters_of(trainer, net), train_plain(make_net<Tied>, recipe).tensors) < 1e-5);
}

TEST_CASE("data_types.buffer_dtype is the buffers' type, and without it a rounded one is named") {
  Recipe recipe = at_each_stage();
  recipe.type = "bf16";
  std::vector<std::string> warnings;
  recipe.options = keeping(warnings);
  Normed net;
  const Tensor frequency = net.first->register_buffer("frequency", at::full({1}, 0.7498942F));
  net.last->register_buffer("third", at::full({1}, 1.0F / 3));
  const Tensor alone = net.register_buffer("alone", at::full({1}, 0.1F));
  const auto product = [&] {
    (void)recipe.trainer(lone_rank(), net);
    return frequency.item<float>() * 4000;
  };
  SECTION("fp32") {
    recipe.keys["data_types.buffer_dtype"] = "fp32";
    CHECK(product() == Approx(2999.577).margin(1e-3));
    CHECK(warnings.empty());
  }
  SECTION("bf16") {
    recipe.keys["data_types.buffer_dtype"] = "bf16";
    CHECK(product() == 3000);
    CHECK(alone.scalar_type() == at::kBFloat16);
    CHECK(warnings.empty());
  }
  SECTION("none") {
    CHECK(product() == 3000);
    CHECK(alone.scalar_type() == at::kFloat);
    REQUIRE(warnings.size() == 1);
    CHECK_HAS(warnings[0], ": 'first.frequency', 'last.third'.");
  }
  CHECK(net.norm->batches.scalar_type() == at::kLong);
}

}  // namespace
}  // namespace zerort::test
