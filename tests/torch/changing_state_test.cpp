// Freezing, integers, buffers that are not saved and curves, through the trainer.
#include "tests/support/scratch.hpp"
#include "tests/torch/runs.hpp"

namespace zerort::test {
namespace {

/// An int8 matrix with a scale for each output, and a table that is worked out anew in each run.
struct QuantizedLayer : Module, TorchUnit {
  explicit QuantizedLayer(int seed)
      : codes(register_parameter(
            "codes", (100 * noise({kWidth, kWidth}, seed)).clamp(-127, 127).to(at::kChar), false)) {
  }

  Tensor forward(const Tensor& x) const {
    const auto scope = gather();
    return x.matmul(codes.to(x.scalar_type())) * scale * table;
  }

  Tensor codes;
  Tensor scale = register_parameter("scale", at::full({kWidth}, 0.01));
  Tensor table = register_buffer("table", non_persistent(at::full({kWidth}, 0.5)));
};

struct QuantizedNet : Net {
  Tensor forward(const Tensor& x, std::int64_t /*number*/) override {
    return second->forward(first->forward(x * gain).tanh()) + shift;
  }

  Tensor gain = register_parameter("gain", at::ones({kWidth}));
  Tensor shift = register_parameter("shift", at::zeros({kWidth}), false);
  std::shared_ptr<QuantizedLayer> first =
      register_module("first", std::make_shared<QuantizedLayer>(1));
  std::shared_ptr<QuantizedLayer> second =
      register_module("second", std::make_shared<QuantizedLayer>(2));
};

}  // namespace

TEST_CASE("a quantized module whose frozen set and groups change matches LibTorch") {
  const Recipe recipe{.stage = GENERATE(0, 1, 2, 3)};
  Tensors found;
  World::run_threads(2, [&](World& world) {
    QuantizedNet net;
    TorchTrainer trainer = recipe.trainer(world, net);
    run_steps(trainer, net, 2);
    trainer.freeze(net.first->parameters());
    trainer.freeze({net.gain});
    trainer.unfreeze({net.shift});
    trainer.engine().set_group({trainer.parameter("shift")},
                               {.lr = 0.05, .beta1 = 0.5, .epsilon = 1e-3});
    run_steps(trainer, net, 5);
    const auto scope = trainer.gather_all();
    if (world.rank() == 0) found = tensors_of(net);
  });

  QuantizedNet net;
  torch::optim::AdamW others({net.gain, net.first->scale, net.second->scale}, adamw_options());
  torch::optim::AdamW own({net.shift}, adamw_options().lr(0.05).betas({0.5, 0.999}).eps(1e-3));
  for (int step = 0; step < 5; ++step) {
    net.gain.set_requires_grad(step < 2);
    net.first->scale.set_requires_grad(step < 2);
    net.shift.set_requires_grad(step >= 2);
    net.zero_grad();
    for (int part = 0; part < 4; ++part) (loss_of(net, 4 * step + part) / 4).backward();
    others.step();
    own.step();
  }
  CHECK(distance(found, tensors_of(net)) < 1e-5);
}

TEST_CASE("a parameter that only the engine has unfrozen is named") {
  QuantizedNet net;
  TorchTrainer trainer = Recipe().trainer(lone_rank(), net);
  trainer.engine().unfreeze({trainer.parameter("shift")});
  CHECK_HAS(any_error_of([&] { run_steps(trainer, net, 1); }), "call TorchTrainer::unfreeze()");
}

TEST_CASE("an export has a module's integers as they are, and no buffer that is not persistent") {
  const Scratch scratch;
  QuantizedNet net;
  const Tensor codes = net.first->codes.clone();
  TorchTrainer trainer = Recipe{.type = "bf16"}.trainer(lone_rank(), net);
  CHECK(net.first->table.scalar_type() == at::kBFloat16);
  export_weights(trainer.engine(), scratch / "model.safetensors");
  const SafetensorsReader reader(scratch / "model.safetensors");
  CHECK(reader.find("first.table") == nullptr);
  const Tensor exported = at::empty_like(codes);
  reader.read("first.codes", view_of(exported));
  CHECK(exported.equal(codes));
}

TEST_CASE("the trainer gives the monitors its loss") {
  const Scratch scratch;
  const Recipe recipe{.micro_batches = 1,
                      .keys = {{"csv_monitor.enabled", "true"},
                               {"csv_monitor.job_name", "run"},
                               {"csv_monitor.output_path", scratch.path()}}};
  QuantizedNet net;
  const auto expected = loss_of(net, 0).item<double>();
  {
    TorchTrainer trainer = recipe.trainer(lone_rank(), net);
    run_steps(trainer, net, 1);
  }
  const std::string rows = contents_of(scratch / "run/Train_Samples_train_loss.csv");
  CHECK(std::stod(rows.substr(rows.rfind(',') + 1)) == Approx(expected));
}

}  // namespace zerort::test
