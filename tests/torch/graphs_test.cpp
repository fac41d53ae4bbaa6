// Loops that are more than one forward pass and its backward pass.
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <atomic>

#include "tests/torch/runs.hpp"

namespace zerort::test {
namespace {

namespace autograd = torch::autograd;
using Layers = std::function<Tensor(const Tensor&)>;

/// Re-entrant checkpointing, as people write it.
struct Reentrant : autograd::Function<Reentrant> {
  struct Held : torch::CustomClassHolder {
    explicit Held(Layers held) : layers(std::move(held)) {}
    Layers layers;
  };

  static Tensor forward(autograd::AutogradContext* context, const Tensor& x, const Layers& layers) {
    context->save_for_backward({x});
    context->saved_data["layers"] = c10::IValue::make_capsule(c10::make_intrusive<Held>(layers));
    return layers(x);
  }

  static autograd::variable_list backward(autograd::AutogradContext* context,
                                          const autograd::variable_list& gradients) {
    const c10::AutoGradMode recording(true);
    const Tensor x = context->get_saved_variables()[0].detach().requires_grad_();
    const auto held = context->saved_data["layers"].toCapsule();
    autograd::backward({dynamic_cast<Held&>(*held).layers(x)}, gradients);
    return {x.grad(), {}};
  }
};

enum class Checkpointing { none, shipped, reentrant };

Tensor run_layers(Checkpointing how, const Layers& layers, const Tensor& x) {
  if (how == Checkpointing::shipped) return recompute(layers, x);
  return how == Checkpointing::reentrant ? Reentrant::apply(x, layers) : layers(x);
}

/// Segments of two units, of one that has run before, of a weight that is tied to a unit outside
/// them, and within another segment. A parameter outside the units is used in and out of them,
/// and one unit also runs with no gradients.
struct Segmented : Net {
  explicit Segmented(Checkpointing chosen) : how(chosen) {}

  Tensor forward(const Tensor& x, std::int64_t /*number*/) override {
    const Layers pair = [this](const Tensor& y) {
      return third->forward(second->forward(y) * gain);
    };
    const Layers again = [this](const Tensor& y) {
      const Tensor learned = second->forward(y);
      const torch::NoGradGuard no_gradients;
      const Tensor fixed = third->forward(y);
      const c10::AutoGradMode recording(learned.requires_grad());
      return learned + fixed;
    };
    const Layers nested = [this, again](const Tensor& y) {
      return last->forward(run_layers(how, again, y));
    };
    const Tensor y = run_layers(how, again, run_layers(how, pair, first->forward(x)));
    return run_layers(how, nested, y * gain);
  }

  Checkpointing how;
  Tensor gain = register_parameter("gain", noise({kWidth}, 9));
  std::shared_ptr<Dense> first = dense("first", 1), second = dense("second", 2),
                         third = dense("third", 3);
  std::shared_ptr<Dense> last =
      register_module("last", std::make_shared<Dense>(first->weight, noise({kWidth}, 4), true));
};

/// With three micro-batches, so that a rank is idle in every second round.
const Recipe kUneven{.micro_batches = 3, .steps = 2};

template <class Train>
void check_at_each_stage(const Outcome& expected, Recipe recipe, const Train& train) {
  for (const int stage : {0, 1, 2, 3}) {
    CAPTURE(stage);
    recipe.stage = stage;
    const Outcome found = train(recipe);
    CHECK(distance(found.masters, expected.tensors) < 1e-4);
    CHECK(found.last.grad_norm == Approx(expected.last.grad_norm).epsilon(1e-5));
  }
}

void check_trains_as(const MakeNet& make, const MakeNet& plain) {
  check_at_each_stage(train_plain(plain, kUneven), kUneven,
                      [&](const Recipe& recipe) { return train_sharded(make, recipe); });
}

template <class Kind, class Choice>
MakeNet make_with(Choice choice) {
  return [choice] { return std::make_shared<Kind>(choice); };
}

TEST_CASE("both forms of activation checkpointing train as the module does without them") {
  check_trains_as(make_with<Segmented>(GENERATE(Checkpointing::shipped, Checkpointing::reentrant)),
                  make_with<Segmented>(Checkpointing::none));
}

/// The first segment's input needs no gradient, and the last captures a tensor that does.
struct RecomputedLora : Lora {
  explicit RecomputedLora(Checkpointing chosen) : how(chosen) {}

  Tensor forward(const Tensor& x, std::int64_t /*number*/) override {
    const auto run = [this](const auto& layer, const Tensor& y) {
      return run_layers(how, [layer](const Tensor& z) { return layer->forward(z); }, y);
    };
    const Tensor skip = run(lower, run(first, x));
    return run_layers(
        how, [this, skip](const Tensor& y) { return last->forward(lower->forward(y) * skip); },
        run(upper, skip));
  }

  Checkpointing how;
};

TEST_CASE("recompute() gives gradients to adapters after frozen layers, and to what it captures") {
  check_trains_as(make_with<RecomputedLora>(Checkpointing::shipped),
                  make_with<RecomputedLora>(Checkpointing::none));
}

struct RecomputedExperts : Experts {
  Tensor forward(const Tensor& x, std::int64_t number) override {
    return recompute([this, number](const Tensor& y) { return Experts::forward(y, number); }, x);
  }
};

TEST_CASE("ranks may use different experts within recompute()") {
  check_trains_as(make_net<RecomputedExperts>, make_net<Experts>);
}

TEST_CASE("recompute() keeps no activation, and runs again with the same randomness and autocast") {
  const Tensor weight = noise({kWidth, kWidth}, 1).requires_grad_();
  c10::weak_intrusive_ptr<c10::StorageImpl> activation{c10::intrusive_ptr<c10::StorageImpl>()};
  const Layers layers = [&](const Tensor& x) {
    const Tensor hidden = at::dropout(x.mm(weight), 0.5, true).tanh();
    activation = hidden.storage().getWeakStorageImpl();
    return hidden.mm(weight);
  };
  const auto run = [&](Checkpointing how) {
    at::manual_seed(7);
    at::autocast::set_autocast_enabled(at::kCPU, true);
    at::autocast::set_autocast_cache_enabled(how != Checkpointing::none);
    const Tensor y = run_layers(how, layers, noise({kRows, kWidth}, 2));
    at::autocast::set_autocast_enabled(at::kCPU, false);
    CHECK(y.scalar_type() == at::kBFloat16);
    CHECK(activation.expired() == (how == Checkpointing::shipped));
    const Tensor between = at::rand({1});
    const Tensor gradient = autograd::grad({y.sum()}, {weight})[0];
    return at::cat({gradient.flatten(), between, at::rand({1})});
  };
  const Tensor expected = run(Checkpointing::none);
  CHECK(run(Checkpointing::shipped).equal(expected));
}

TEST_CASE("recompute() refuses to run again with other tensors, or with changed weights") {
  Stack net;
  TorchTrainer trainer = Recipe{.stage = GENERATE(2, 3)}.trainer(lone_rank(), net);
  bool scaled = false;
  const Layers layers = [&](const Tensor& x) {
    return net.first->forward(scaled ? x * net.gain : x);
  };
  const Tensor loss = recompute(layers, noise({kRows, kWidth}, 1)).sum();
  SECTION("other tensors") {
    scaled = true;
    CHECK_HAS(any_error_of([&] { trainer.backward(loss); }),
              "used other tensors when it ran again");
  }
  SECTION("changed weights") {
    trainer.engine().write(trainer.parameter("first.bias"), Field::master,
                           std::vector<float>(kWidth));
    CHECK_HAS(any_error_of([&] { trainer.backward(loss); }), "modified by an inplace operation");
  }
}

TEST_CASE("with checkpointing, gradients and gathered weights still exist a few units at a time") {
  const Checkpointing how = GENERATE(Checkpointing::shipped, Checkpointing::reentrant);
  Deep net;
  TorchTrainer trainer = Recipe{}.trainer(lone_rank(), net);
  Tensor y = noise({kRows, kWidth}, 1).requires_grad_();
  for (const auto& layer : net.layers) {
    y = run_layers(how, [layer](const Tensor& x) { return layer->forward(x); }, y);
  }
  trainer.backward(y.sum());
  const MemoryReport report = trainer.engine().memory();
  CHECK(report.live_gradients.peak_bytes <= 2 * kUnitBytes);
  CHECK(report.gathered_weights.peak_bytes <= 2 * kUnitBytes);
}

/// The gradient of the output with respect to the input is part of the output.
struct Penalized : Segmented {
  using Segmented::Segmented;

  Tensor forward(const Tensor& x, std::int64_t number) override {
    const Tensor real = Segmented::forward(x, number);
    const Tensor mixed = (x * 0.5).requires_grad_();
    const Tensor slope = autograd::grad({Segmented::forward(mixed, number).sum()}, {mixed}, {},
                                        std::nullopt, /*create_graph=*/true)[0];
    return real + (slope.norm(2, 1, true) - 1).square();
  }
};

TEST_CASE("a gradient penalty takes autograd::grad() through the units, and through recompute()") {
  check_trains_as(make_with<Penalized>(GENERATE(Checkpointing::none, Checkpointing::shipped)),
                  make_with<Penalized>(Checkpointing::none));
}

/// `round` runs a rank's share of a step.
template <class Round>
Outcome train_by(const MakeNet& make, const Recipe& recipe, const Round& round) {
  Outcome outcome;
  World::run_threads(recipe.ranks, [&](World& world) {
    const auto net = make();
    TorchTrainer trainer = recipe.trainer(world, *net);
    StepResult last;
    for (int step = 0; step < recipe.steps; ++step) last = round(trainer, *net, step, world.rank());
    Tensors masters = masters_of(trainer, *net);
    if (world.rank() == 0) outcome = {.masters = std::move(masters), .last = last};
  });
  return outcome;
}

TEST_CASE("two forward passes may come before their backward passes, in either order") {
  const MakeNet makers[] = {make_net<Tied>, make_net<Experts>, make_net<Stack>};
  const MakeNet make = makers[GENERATE(0, 1, 2)];
  const bool one_micro_batch = GENERATE(false, true);
  CAPTURE(one_micro_batch);
  const auto round = [&](TorchTrainer& trainer, Net& net, int step, int rank) {
    const double share = one_micro_batch ? 0.5 : 1;
    const Tensor losses[] = {loss_of(net, 4 * step + rank) * share,
                             loss_of(net, 4 * step + 2 + rank) * share};
    trainer.backward(losses[step % 2]);
    if (!one_micro_batch) trainer.step();
    trainer.backward(losses[1 - step % 2]);
    return trainer.step();
  };
  check_at_each_stage(train_plain(make, {.steps = 2}),
                      {.micro_batches = one_micro_batch ? 2 : 4, .steps = 2},
                      [&](const Recipe& recipe) { return train_by(make, recipe, round); });
}

Tensor fake_of(Net& generator, std::int64_t number) {
  return generator.forward(noise({kRows, kWidth}, 3000 + number), number).to(at::kFloat);
}

Tensor score_of(Net& critic, const Tensor& x) {
  return at::softplus(critic.forward(x, 0).to(at::kFloat)).mean();
}

Tensor critic_loss(Net& critic, const Tensor& fake, std::int64_t number) {
  return score_of(critic, fake.detach()) - score_of(critic, noise({kRows, kWidth}, number));
}

/// A generator and a critic, each with its own trainer. Neither's stage need be the other's.
template <class Round>
Tensors train_pair(const Recipe& generating, const Recipe& judging, const Round& round) {
  Tensors masters;
  World::run_threads(2, [&](World& world) {
    Experts generator;
    Stack critic;
    TorchTrainer first = generating.trainer(world, generator);
    TorchTrainer second = judging.trainer(world, critic);
    while (first.engine().progress().steps < generating.steps) {
      round(first, generator, second, critic, first.engine().micro_batch().value_or(0));
    }
    Tensors both = masters_of(first, generator);
    both.merge(masters_of(second, critic));
    if (world.rank() == 0) masters = both;
  });
  return masters;
}

const std::pair<int, int> kStagePairs[] = {{0, 0}, {1, 1}, {2, 2}, {3, 3}, {2, 3}, {3, 2}};

/// The loss of the module's micro-batch is given to this module alone.
void step_alone(Net& net, torch::optim::AdamW& optimizer, const Tensor& loss) {
  for (const Tensor& tensor : net.parameters()) tensor.mutable_grad() = at::zeros_like(tensor);
  loss.backward({}, {}, false, net.parameters());
  optimizer.step();
}

TEST_CASE("in a GAN, only the trainer whose backward() was called takes gradients") {
  const Recipe recipe{.micro_batches = 2, .steps = 3};
  Experts generator;
  Stack critic;
  torch::optim::AdamW generating(generator.parameters(), adamw_options());
  torch::optim::AdamW judging(critic.parameters(), adamw_options());
  for (int first = 0; first < 2 * recipe.steps; first += 2) {
    const Tensor fakes[] = {fake_of(generator, first), fake_of(generator, first + 1)};
    step_alone(
        critic, judging,
        (critic_loss(critic, fakes[0], first) + critic_loss(critic, fakes[1], first + 1)) / 2);
    step_alone(generator, generating,
               -(score_of(critic, fakes[0]) + score_of(critic, fakes[1])) / 2);
  }
  Tensors expected = tensors_of(generator);
  expected.merge(tensors_of(critic));

  std::atomic<int> grads = 0;
  const auto round = [&](TorchTrainer& first, Net& maker, TorchTrainer& second, Net& judge,
                         std::int64_t number) {
    const Tensor fake = fake_of(maker, number);
    second.backward(critic_loss(judge, fake, number));
    second.step();
    first.backward(-score_of(judge, fake));
    first.step();
    for (const Tensor& tensor : judge.parameters()) grads += tensor.grad().defined() ? 1 : 0;
  };
  for (const auto& [first, second] : kStagePairs) {
    CAPTURE(first, second);
    const Recipe one{.stage = first, .micro_batches = 2, .steps = recipe.steps};
    CHECK(distance(train_pair(one, {.stage = second, .micro_batches = 2}, round), expected) < 1e-4);
  }
  CHECK(grads == 0);
}

/// What train_pair() trains, as one module.
struct Joined : Net {
  Tensor forward(const Tensor& x, std::int64_t number) override {
    return critic->forward(generator->forward(x, number), number);
  }

  std::shared_ptr<Experts> generator = register_module("generator", std::make_shared<Experts>());
  std::shared_ptr<Stack> critic = register_module("critic", std::make_shared<Stack>());
};

Tensor joint_loss(Net& generator, Net& critic, std::int64_t number) {
  const Tensor y =
      critic.forward(generator.forward(noise({kRows, kWidth}, 1000 + number), number), 0);
  return at::mse_loss(y.to(at::kFloat), noise({kRows, kWidth}, 2000 + number));
}

TEST_CASE("one loss gives gradients to several trainers, listed in any order") {
  Tensors expected;
  for (const auto& [name, values] : train_plain(make_net<Joined>, kUneven).tensors) {
    expected[name.substr(name.find('.') + 1)] = values;
  }
  const bool reversed = GENERATE(false, true);
  const auto round = [&](TorchTrainer& first, Net& maker, TorchTrainer& second, Net& judge,
                         std::int64_t number) {
    backward(joint_loss(maker, judge, number),
             {reversed ? second : first, reversed ? first : second});
    first.step();
    second.step();
  };
  for (const auto& [first, second] : kStagePairs) {
    CAPTURE(first, second, reversed);
    const Recipe one{.stage = first, .micro_batches = 3, .steps = kUneven.steps};
    CHECK(distance(train_pair(one, {.stage = second, .micro_batches = 3}, round), expected) < 1e-4);
  }
}

TEST_CASE("trainers that share a loss may have different loss scales, and fail together") {
  const Recipe recipe{.micro_batches = 1, .steps = 1};
  Experts generator;
  Stack critic;
  TorchTrainer first = Recipe{.micro_batches = 1, .type = "fp16"}.trainer(lone_rank(), generator);
  TorchTrainer second = recipe.trainer(lone_rank(), critic);
  CHECK_HAS(error_of<InputError>([&] { backward({}, {first, first}); }), "one trainer twice");

  const Tensor spoiled = joint_loss(generator, critic, 0);
  spoiled.register_hook([](const Tensor&) { throw std::runtime_error("a mishap"); });
  CHECK_THROWS(backward(spoiled, {first, second}));
  CHECK_HAS(error_of<InputError>([&] { first.step(); }), "a mishap");
  CHECK_HAS(error_of<InputError>([&] { second.step(); }), "a mishap");

  backward(joint_loss(generator, critic, 0), {first, second});
  CHECK(std::hypot(first.step().grad_norm, second.step().grad_norm) ==
        Approx(train_plain(make_net<Joined>, recipe).last.grad_norm).epsilon(0.01));
}

/// Feeds the module its own output. Odd lengths end in the middle of it.
Tensor generated_by(Lora& net, int length) {
  Tensor y = noise({1, kWidth}, length);
  for (int token = 0; token < length; ++token) y = net.forward(y, 0);
  return length % 2 == 0 ? y : net.upper->forward(y);
}

TEST_CASE("within generate(), ranks stop at different lengths, or throw, and training goes on") {
  const Recipe recipe{.stage = GENERATE(0, 1, 2, 3),
                      .ranks = 4,
                      .steps = 1,
                      .keys = {{"zero_optimization.overlap_comm", GENERATE("false", "true")}}};
  constexpr int kLengths[] = {0, 1, 6, 3};
  Tensor found[4];
  std::string errors[4];
  std::int64_t peaks[4] = {};
  Tensors masters[4];
  World::run_threads(4, [&](World& world) {
    const int rank = world.rank();
    Lora net;
    TorchTrainer trainer = recipe.trainer(world, net);
    errors[rank] = thrown_by([&] {
      trainer.generate([&] {
        found[rank] = generated_by(net, kLengths[rank]);
        if (rank == 3) net.lower->forward(at::ones({1, 1}));
      });
    });
    peaks[rank] = trainer.engine().memory().gathered_weights.peak_bytes;
    run_steps(trainer, net, recipe.steps);
    masters[rank] = masters_of(trainer, net);
  });
  Lora plain;
  for (int rank = 0; rank < 4; ++rank) {
    CHECK(found[rank].allclose(generated_by(plain, kLengths[rank]), 0, 1e-6));
    CHECK_FALSE(found[rank].requires_grad());
    CHECK(errors[rank].empty() == (rank != 3));
    CHECK(peaks[rank] < 4 * kUnitBytes);
  }
  CHECK(distance(masters[0], train_plain(make_net<Lora>, recipe).tensors) < 1e-5);
}

TEST_CASE("what would leave peers waiting within generate() is refused") {
  Stack net;
  Tied other;
  TorchTrainer trainer = Recipe{}.trainer(lone_rank(), net);
  TorchTrainer second = Recipe{}.trainer(lone_rank(), other);
  const std::function<void()> calls[] = {
      [&] { loss_of(other, 0); }, [&] { (void)trainer.gather_all(); },
      [&] { trainer.backward({}); }, [&] { trainer.step(); }, [&] { second.generate([] {}); }};
  for (const auto& call : calls) {
    CHECK_HAS(error_of<InputError>([&] { trainer.generate(call); }), "within generate()");
  }
  const auto scope = second.gather_all();
  CHECK_NOTHROW(trainer.generate(calls[0]));
}

TEST_CASE("an exception in a recomputation or a penalty discards the step on every rank") {
  const Recipe recipe{.stage = GENERATE(2, 3), .micro_batches = 2, .steps = 2};
  const Checkpointing how =
      GENERATE(Checkpointing::none, Checkpointing::shipped, Checkpointing::reentrant);
  CAPTURE(recipe.stage, how);
  const auto loss_in = [&](Net& net, std::int64_t number, bool fails) {
    const Tensor x = noise({kRows, kWidth}, number).requires_grad_();
    const Tensor y = run_layers(
        how,
        [&net, fails](const Tensor& z) {
          const Tensor inner = net.forward(z, 0);
          if (fails && inner.requires_grad()) {
            inner.register_hook([](const Tensor&) { throw std::runtime_error("a mishap"); });
          }
          return inner * 2;
        },
        x);
    if (how != Checkpointing::none) return y.sum();
    return autograd::grad({y.sum()}, {x}, {}, std::nullopt, true)[0].square().sum();
  };
  std::string errors[2];
  double norms[2] = {};
  World::run_threads(2, [&](World& world) {
    const int rank = world.rank();
    Stack net;
    TorchTrainer trainer = recipe.trainer(world, net);
    trainer.engine().set_learning_rate(0);
    for (const int step : {0, 1, 2}) {
      const std::string caught =
          thrown_by([&] { trainer.backward(loss_in(net, rank, step == 1 && rank == 1)); });
      // The trainer does not see what autograd::grad() throws.
      if (!caught.empty() && how == Checkpointing::none) trainer.engine().fail_step(caught);
      errors[rank] += thrown_by<InputError>([&] { norms[rank] = trainer.step().grad_norm; });
      if (step < 2) norms[rank] = 0;
    }
  });
  Stack plain;
  ((loss_in(plain, 0, false) + loss_in(plain, 1, false)) / 2).backward();
  double squares = 0;
  for (const Tensor& tensor : plain.parameters())
    squares += tensor.grad().square().sum().item<double>();
  for (const int rank : {0, 1}) {
    CHECK_HAS(errors[rank], "a mishap");
    CHECK(norms[rank] == Approx(std::sqrt(squares)).epsilon(1e-5));
  }
}

}  // namespace
}  // namespace zerort::test
