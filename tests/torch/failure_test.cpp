// A loop that catches an exception and goes on to step().
#include <stdexcept>

#include "tests/torch/runs.hpp"

namespace zerort::test {
namespace {

enum class Mishap {
  backward,
  loss_shape,
  loss_detached,
  own_check,
  in_unit,
  between_units,
  in_loss
};

void throw_mishap() { throw std::runtime_error("a mishap"); }

/// With a unit within a unit, one that runs twice, and a parameter outside them.
struct Fragile : Net {
  Tensor forward(const Tensor& x, std::int64_t /*number*/) override {
    const Tensor y = first->forward(x) * gain;
    if (mishap == Mishap::between_units) throw_mishap();
    if (mishap == Mishap::backward) y.register_hook([](const Tensor&) { throw_mishap(); });
    const Tensor z = lora->forward(mishap == Mishap::in_unit ? y.t() : y);
    return last->forward(last->forward(z));
  }

  void run_backward(TorchTrainer& trainer) {
    const Tensor loss = loss_of(*this, 50);
    if (mishap == Mishap::in_loss) throw_mishap();
    if (mishap == Mishap::loss_shape) trainer.backward(loss.expand({3}));
    if (mishap == Mishap::loss_detached) trainer.backward(loss.detach());
    gain.set_requires_grad(mishap != Mishap::own_check);
    trainer.backward(loss);
  }

  std::optional<Mishap> mishap;
  Tensor gain = register_parameter("gain", noise({kWidth}, 9));
  std::shared_ptr<Dense> first = dense("first", 1);
  std::shared_ptr<LoraLayer> lora = register_module("lora", std::make_shared<LoraLayer>(2));
  std::shared_ptr<Dense> last = dense("last", 3);
};

std::string cause_of(Mishap mishap) {
  if (mishap == Mishap::backward) return "a mishap";
  if (mishap == Mishap::loss_shape) return "shape [3]";
  if (mishap == Mishap::loss_detached) return "NoGradGuard";
  return mishap == Mishap::own_check ? "'gain' was frozen" : "forward pass";
}

bool trainer_sees(Mishap mishap, int stage) {
  if (mishap == Mishap::in_unit) return stage == 3;
  return mishap != Mishap::between_units && mishap != Mishap::in_loss;
}

/// Trains as `recipe` says, with a failed step after the first `good_steps`.
void check_step_is_discarded(const Recipe& recipe, Mishap mishap, int good_steps, bool everywhere,
                             bool on_engine = false, bool told = false) {
  CAPTURE(recipe.stage, mishap, good_steps, everywhere, on_engine, told);
  const int rounds = recipe.micro_batches / 2;
  std::string caught[2];
  std::string errors[2];
  Tensors masters[2];
  World::run_threads(2, [&](World& world) {
    const int rank = world.rank();
    Fragile net;
    TorchTrainer trainer = recipe.trainer(world, net);
    const auto step = [&] { on_engine ? trainer.engine().step() : trainer.step(); };
    const auto run_rounds = [&](int first, int end) {
      for (int round = first; round < end; ++round) {
        trainer.backward(loss_of(net, 2 * round + rank));
        step();
      }
    };
    run_rounds(0, good_steps * rounds);
    if (everywhere || rank == 1) net.mishap = mishap;
    caught[rank] = thrown_by([&] { net.run_backward(trainer); });
    if (!caught[rank].empty() && (told || !trainer_sees(mishap, recipe.stage))) {
      trainer.engine().fail_step("the forward pass or backward() threw: " + caught[rank]);
    }
    net.mishap.reset();
    net.gain.set_requires_grad(true);
    errors[rank] = thrown_by<InputError>([&] {
      step();
      run_rounds(1, rounds);
    });
    run_rounds(good_steps * rounds, recipe.steps * rounds);
    masters[rank] = masters_of(trainer, net);
  });
  CHECK(caught[0].empty() == !everywhere);
  CHECK_FALSE(caught[1].empty());
  const Tensors expected = train_plain(make_net<Fragile>, recipe).tensors;
  for (const int rank : {0, 1}) {
    CHECK_HAS(errors[rank], cause_of(mishap));
    CHECK(distance(masters[rank], expected) < 1e-5);
  }
}

TEST_CASE("whatever backward() throws, the step is discarded on every rank, and training goes on") {
  const Recipe recipe{.stage = GENERATE(0, 1, 2, 3), .micro_batches = GENERATE(2, 4), .steps = 2};
  const Mishap mishap =
      GENERATE(Mishap::backward, Mishap::loss_shape, Mishap::loss_detached, Mishap::own_check);
  check_step_is_discarded(recipe, mishap, 0, /*everywhere=*/false);
  check_step_is_discarded(recipe, mishap, 1, /*everywhere=*/true);
  check_step_is_discarded(recipe, mishap, 1, /*everywhere=*/false, /*on_engine=*/true);
  check_step_is_discarded(recipe, mishap, 1, /*everywhere=*/false, /*on_engine=*/false,
                          /*told=*/true);
}

TEST_CASE("an exception in the forward pass discards the step too") {
  const Recipe recipe{.stage = GENERATE(0, 1, 2, 3), .micro_batches = GENERATE(2, 4), .steps = 2};
  const Mishap mishap = GENERATE(Mishap::in_unit, Mishap::between_units, Mishap::in_loss);
  check_step_is_discarded(recipe, mishap, 0, /*everywhere=*/true);
  check_step_is_discarded(recipe, mishap, 1, /*everywhere=*/false);
}

TEST_CASE("a loop that leaves out backward() gives no gradient, and is warned once") {
  const int stage = GENERATE(0, 1, 2, 3);
  std::vector<std::string> warnings[2];
  Tensors masters[2];
  const auto train = [&](bool leaves_out) {
    World::run_threads(2, [&](World& world) {
      const int rank = world.rank();
      Recipe recipe{.stage = stage, .micro_batches = 2};
      recipe.options.engine.log = [&](LogLevel level, std::string_view line) {
        if (level == LogLevel::warning) warnings[rank].emplace_back(line);
      };
      Fragile net;
      TorchTrainer trainer = recipe.trainer(world, net);
      for (int step = 0; step < 4; ++step) {
        const Tensor loss = loss_of(net, 2 * step + rank);
        const bool wanted = step % 2 == 1 || (rank == 1 && stage < 3);
        if (wanted || !leaves_out) trainer.backward(wanted ? loss : Tensor());
        trainer.step();
      }
      masters[rank] = masters_of(trainer, net);
    });
    return masters[0];
  };
  const Tensors expected = train(/*leaves_out=*/false);
  CHECK(warnings[0].empty());
  CHECK(distance(train(/*leaves_out=*/true), expected) == 0);
  REQUIRE(warnings[0].size() == 1);
  CHECK_HAS(warnings[0][0], "a forward pass with no backward()");
}

TEST_CASE("a backward pass that throws between two parameters moves neither") {
  const Recipe recipe{.stage = GENERATE(0, 1, 2, 3), .micro_batches = 2};
  std::string errors[2];
  Tensors masters[2];
  World::run_threads(2, [&](World& world) {
    Module net;
    const Tensor a = net.register_parameter("a", at::ones({1}));
    const Tensor b = net.register_parameter("b", at::ones({1}));
    TorchTrainer trainer = recipe.trainer(world, net);
    const Tensor inner = a * 1;
    if (world.rank() == 0) inner.register_hook([](const Tensor&) { throw_mishap(); });
    thrown_by([&] { trainer.backward(b * inner); });
    errors[world.rank()] = thrown_by<InputError>([&] { trainer.step(); });
    masters[world.rank()] = masters_of(trainer, net);
  });
  for (const int rank : {0, 1}) {
    CHECK_HAS(errors[rank], "a mishap");
    CHECK(distance(masters[rank], {{"a", at::ones({1})}, {"b", at::ones({1})}}) == 0);
  }
}

TEST_CASE("a forward pass that throws may be tried again, and a rank may run none") {
  const Recipe recipe{.stage = GENERATE(0, 1, 2, 3), .micro_batches = 1, .steps = 1};
  Fragile net;
  TorchTrainer trainer = recipe.trainer(lone_rank(), net);
  net.mishap = Mishap::in_unit;
  CHECK_THROWS(loss_of(net, 0));
  net.mishap.reset();
  run_steps(trainer, net, 1);
  CHECK(distance(masters_of(trainer, net), train_plain(make_net<Fragile>, recipe).tensors) < 1e-5);
  CHECK(trainer.step().grad_norm == 0);
}

}  // namespace
}  // namespace zerort::test
