#include <cmath>

#include "tests/gpt/runs.hpp"

namespace gpt::test {
namespace {

/// Five micro-batches a step, which leave a rank idle in the last round on 2, 3 or 4 ranks.
zerort::Config quick_config(int stage) {
  return zerort::Config::parse(R"({
    "train_batch_size": 10,
    "train_micro_batch_size_per_gpu": 2,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-5}},
    "zero_optimization": {"stage3_param_persistence_threshold": 20}
  })")
      .set("zero_optimization.stage", std::to_string(stage));
}

void check_same_bits(const Run& found, const Run& expected) {
  CHECK(found.metrics == expected.metrics);
  CHECK((found.weights == expected.weights));
}

void check_same_curve(const Run& found, const Run& expected, double tolerance) {
  for (const char* name : {"loss", "grad_norm"}) {
    const std::vector<double> values = expected.column(name);
    REQUIRE(found.column(name).size() == values.size());
    for (std::size_t step = 0; step < values.size(); ++step) {
      CAPTURE(name, step);
      CHECK(found.column(name)[step] == Approx(values[step]).epsilon(tolerance));
    }
  }
}

}  // namespace

TEST_CASE("each shipped config lowers the loss from that of a uniform guess") {
  Options options = small_model();
  options.run.steps = 30;
  for (const char* name : {"zero1.json", "zero2.json", "zero3.json"}) {
    CAPTURE(name);
    const std::vector<double> losses = run(2, shipped_config(name), options).column("loss");
    REQUIRE(losses.size() == 30);
    CHECK(losses.front() == Approx(std::log(256)).epsilon(0.01));
    CHECK(losses.back() < losses.front() - 0.3);
  }
}

TEST_CASE("zero2.json and zero3.json give the same bits") {
  check_same_bits(run(2, shipped_config("zero3.json")), run(2, shipped_config("zero2.json")));
}

TEST_CASE("losses and weights are the same bits on any number of ranks, at stages 2 and 3") {
  for (const char* type : {"bf16.enabled", "fp16.enabled"}) {
    const Run alone = run(1, quick_config(2).set(type, "true"));
    for (const auto& [ranks, stage] : {std::pair{2, 2}, {3, 2}, {1, 3}, {2, 3}, {3, 3}}) {
      CAPTURE(type, ranks, stage);
      check_same_bits(run(ranks, quick_config(stage).set(type, "true")), alone);
    }
  }
}

TEST_CASE("stages 0 and 1, the 16-bit types and token averaging follow the FP32 curve") {
  const Run plain = run(1, quick_config(2));
  check_same_curve(run(2, quick_config(0)), plain, 1e-5);
  check_same_curve(run(3, quick_config(1)), plain, 1e-5);
  check_same_curve(run(2, quick_config(2).set("zerort.reduction.average", "tokens")), plain, 1e-5);
  check_same_curve(run(2, quick_config(2).set("bf16.enabled", "true")), plain, 2e-2);
  check_same_curve(
      run(2, quick_config(2).set("fp16.enabled", "true").set("fp16.initial_scale_power", "10")),
      plain, 2e-3);
}

TEST_CASE("2 tensor x 2 data ranks follow one rank, with the same bits under overlap") {
  const Run alone = run(1, quick_config(2));
  for (const int stage : {1, 2, 3}) {
    CAPTURE(stage);
    zerort::Config config = quick_config(stage).set("tensor_parallel.autotp_size", "2");
    const Run blocking = run(4, config.set("tensor_parallel.tp_overlap_comm", "false"));
    check_same_curve(blocking, alone, 1e-5);
    check_same_bits(run(4, config.set("tensor_parallel.tp_overlap_comm", "true")), blocking);

    double farthest = 0;
    for (std::size_t index = 0; index < alone.weights.size(); ++index) {
      farthest =
          std::max<double>(std::abs(blocking.weights[index] - alone.weights[index]), farthest);
    }
    CHECK(farthest < 1e-5);
  }
}

TEST_CASE("Muon trains gpt alike on any data ranks, and is refused under tensor parallelism") {
  const auto muon = [](int stage) {
    return quick_config(stage).set("optimizer", R"({"type": "muon", "params": {"lr": 0.05}})");
  };
  Options options = small_model();
  options.run.steps = 20;
  const Run alone = run(1, muon(2), options);
  CHECK(alone.column("loss").back() < std::log(256) - 0.3);
  check_same_bits(run(2, muon(3), options), alone);
  CHECK_HAS(refusal(options, muon(2).set("tensor_parallel.autotp_size", "2")),
            "optimizer.type is Muon and tensor_parallel.autotp_size is 2");
}

TEST_CASE("gpt supplies what a config leaves open, and nothing that it states") {
  const auto batch_of = [](const char* text) {
    std::pair<std::int64_t, std::int64_t> sizes;
    zerort::World::run_threads(2, [&](zerort::World& world) {
      const Job job(world, zerort::Config::parse(text), small_model());
      const auto network = make_transformer(world, job.config, job.architecture, job.initializer);
      if (world.rank() != 0) return;
      sizes = {network->engine().micro_batches_per_step(), network->engine().micro_batch_size()};
    });
    return std::to_string(sizes.first) + " x " + std::to_string(sizes.second);
  };
  CHECK(batch_of("{}") == "8 x 4");
  CHECK(batch_of(R"({"train_batch_size": "auto", "gradient_accumulation_steps": "auto",
                     "train_micro_batch_size_per_gpu": "auto"})") == "8 x 4");
  CHECK(batch_of(R"({"train_batch_size": 6})") == "2 x 3");
  CHECK(batch_of(R"({"train_micro_batch_size_per_gpu": 5})") == "2 x 5");
  CHECK(batch_of(R"({"gradient_accumulation_steps": 3})") == "6 x 4");
  CHECK(batch_of(R"({"gradient_accumulation_steps": 3, "train_batch_size": 6})") == "6 x 1");
}

TEST_CASE("an automatic schedule is fitted to the run") {
  const auto config = zerort::Config::parse(R"({
    "optimizer": {"type": "AdamW", "params": {"lr": 0.5e-3}},
    "scheduler": {"type": "WarmupDecayLR", "params": {
      "warmup_max_lr": "auto", "warmup_num_steps": "auto", "total_num_steps": "auto"}}
  })");
  Options options = small_model();
  options.run.steps = 6;
  const std::vector<double> expected{0, 0, 0.5e-3, 0.5e-3, 0.375e-3, 0.25e-3};
  const std::vector<double> rates = run(1, config, options).column("lr");
  REQUIRE(rates.size() == expected.size());
  for (std::size_t step = 0; step < rates.size(); ++step)
    CHECK(rates[step] == Approx(expected[step]));
}

}  // namespace gpt::test
