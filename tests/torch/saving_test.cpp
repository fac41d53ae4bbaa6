#include <torch/serialize.h>

#include "tests/support/scratch.hpp"
#include "tests/torch/runs.hpp"

namespace zerort::test {
namespace {

/// What the last rank's module holds once `work` is done.
Tensors after(const Recipe& recipe, const std::function<void(TorchTrainer&, Net&)>& work) {
  Tensors tensors;
  World::run_threads(recipe.ranks, [&](World& world) {
    Normed net;
    // Outside every unit, and so gathered all along.
    net.register_parameter("spare", at::ones({kWidth}));
    TorchTrainer trainer = recipe.trainer(world, net);
    work(trainer, net);
    const auto scope = trainer.gather_all();
    if (world.rank() + 1 == world.size()) tensors = tensors_of(net);
  });
  return tensors;
}

TEST_CASE("a checkpoint restores weights and BatchNorm's buffers, at another stage too") {
  const Scratch scratch;
  const Tensors unbroken = after({.stage = 2}, [&](TorchTrainer& trainer, Net& net) {
    run_steps(trainer, net, 3);
    Checkpoints(trainer.engine(), scratch.path()).save();
    run_steps(trainer, net, 5);
  });
  const Tensors resumed = after({.stage = GENERATE(2, 3)}, [&](TorchTrainer& trainer, Net& net) {
    load_checkpoint(trainer.engine(), scratch.path());
    run_steps(trainer, net, 5);
  });
  CHECK(unbroken.at("norm.num_batches_tracked").item<float>() == 10);
  CHECK(distance(resumed, unbroken) == 0);
}

TEST_CASE("an export loads into another trainer, and torch::save() works within gather_all()") {
  const Scratch scratch;
  const Recipe recipe{.ranks = 1};
  const Tensors trained = after(recipe, [&](TorchTrainer& trainer, Net& net) {
    run_steps(trainer, net, 2);
    export_weights(trainer.engine(), scratch / "model.safetensors");
    const auto scope = trainer.gather_all();
    torch::save(static_cast<Normed&>(net).last, scratch / "last.pt");
  });
  const Tensors loaded = after(
      {}, [&](TorchTrainer& trainer, Net&) { load_weights(trainer.engine(), scratch.path()); });
  CHECK(distance(loaded, trained) == 0);

  auto last = std::make_shared<Dense>(0);
  torch::load(last, scratch / "last.pt");
  CHECK(last->weight.equal(trained.at("last.weight")));
}

}  // namespace
}  // namespace zerort::test
