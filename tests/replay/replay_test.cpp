#include <cmath>

#include "tests/replay/runs.hpp"

using namespace zerort;
using namespace zerort::test;

namespace {

double distance(const Tensors& weights, const Tensors& others, const std::string& prefix = "") {
  double squares = 0;
  for (const auto& [name, values] : weights) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      squares += std::pow(static_cast<double>(values[i]) - others.at(prefix + name).at(i), 2);
    }
  }
  return std::sqrt(squares);
}

/// Plain SGD at a rate of 1, on four micro-batches a step, with a trace of the test's own.
struct SmallReplay : Replay {
  explicit SmallReplay(const Tensors& tensors, DType type = DType::f32) {
    config = scratch / "config.json";
    trace = scratch / "trace";
    set_contents(config, R"({"train_batch_size": 4, "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0, "optimizer": {"type": "SGD", "params": {"lr": 1}}})");
    write_tensors(trace, tensors, type);
  }
};

}  // namespace

TEST_CASE("replay matches each run of DeepSpeed's") {
  const std::string run =
      GENERATE("adam-l2-decay-stage3", "adam-warmup-log-stage1", "adamw-cosine-stage3",
               "adamw-one-cycle-stage1", "adamw-stage3", "sgd-predivide-stage1", "sgd-sum-stage1");
  CAPTURE(run);
  const Replay replay{config_of(run)};
  replay.run(2);

  const Tensors expected = tensors_in(kRuns / run / "weights.safetensors");
  const double moved = distance(expected, tensors_in(kTrace), "init/");
  CHECK(distance(expected, replay.weights()) <= 5e-5 * moved);
  for (const char* key : {"step", "lr", "grad_norm"}) {
    const auto theirs = column_of(contents_of(kRuns / run / "metrics.jsonl"), key);
    const auto ours = column_of(replay.metrics(), key);
    REQUIRE(ours.size() == theirs.size());
    for (std::size_t i = 0; i < ours.size(); ++i) {
      CAPTURE(key, i);
      CHECK(std::abs(ours[i] - theirs[i]) <= 1e-5 * theirs[i]);
    }
  }
}

TEST_CASE("replay gives the same bits for any ranks, stage and bucket size") {
  const Replay replay{config_of("adamw-stage3")};
  replay.run(1, layout(2));
  const std::size_t expected = replay.fingerprint();
  for (const int ranks : {1, 2, 3, 4, 6}) {
    for (const int stage : {2, 3}) {
      for (const char* bucket : {"1", "1000", "5e8"}) {
        CAPTURE(ranks, stage, bucket);
        replay.run(ranks, layout(stage, bucket));
        CHECK(replay.fingerprint() == expected);
      }
    }
  }
}

TEST_CASE("a run saved on 4 ranks resumes on any number with the unbroken run's bits") {
  const Replay replay{config_of("adam-l2-decay-stage3")};
  replay.run(2, layout(2));
  const std::size_t expected = replay.fingerprint();
  const std::string directory = replay.scratch / "checkpoints";
  replay.run(4, layout(2, "1000") + Words{"--steps", "3", "--save", directory});
  CHECK(column_of(replay.metrics(), "step") == std::vector<double>{1, 2, 3});
  for (const int ranks : {1, 3, 5, 6}) {
    for (const int stage : {2, 3}) {
      CAPTURE(ranks, stage);
      replay.run(ranks, layout(stage) + Words{"--load", directory});
      CHECK(replay.fingerprint() == expected);
    }
  }
}

TEST_CASE("a trace of any type runs under a config of any type") {
  const DType type = GENERATE(DType::f32, DType::bf16, DType::f16);
  const SmallReplay replay({{"init/w", {1, 2}}, {"grad/0/w", {3, -1}}, {"grad/3/w", {5, -1}}},
                           type);
  for (const Words& options :
       {Words{}, Words{"--set", "bf16.enabled=true"},
        Words{"--set", "fp16.enabled=true", "--set", "fp16.loss_scale=1024"}}) {
    replay.run(2, options);
    CHECK(replay.weights() == Tensors{{"w", {-1, 2.5}}});
  }
}

TEST_CASE("missing gradients are zeros, also where a trace ends within a step") {
  const SmallReplay replay({{"init/a/b", {0}},
                            {"init/empty", {}},
                            {"init/unused", {7}},
                            {"grad/1/a/b", {4}},
                            {"grad/4/a/b", {8}}});
  for (const int ranks : {1, 3, 5}) {
    replay.run(ranks, layout(3));
    CHECK(replay.weights() == Tensors{{"a/b", {-3}}, {"empty", {}}, {"unused", {7}}});
  }
}

TEST_CASE("the metrics say which steps were skipped") {
  const SmallReplay replay({{"init/w", {0}}, {"grad/1/w", {INFINITY}}, {"grad/4/w", {2}}});
  replay.run(2);
  CHECK(replay.metrics() == R"({"step": 1, "lr": 1, "grad_norm": null, "skipped": true}
{"step": 2, "lr": 1, "grad_norm": 0.5, "skipped": false}
)");
}

TEST_CASE("a malformed trace is an error on every rank") {
  const auto [name, size, cause] = GENERATE(table<std::string, std::size_t, std::string>({
      {"grad/0/w", 3, "grad/0/w has the shape [3], but init/w has [2]"},
      {"grad/0/v", 2, "grad/0/v has no init/v"},
      {"grad/-1/w", 2, "neither init/NAME nor grad/K/NAME"},
      {"grad/01/w", 2, "neither init/NAME nor grad/K/NAME"},
      {"grad/", 2, "neither init/NAME nor grad/K/NAME"},
      {"w", 2, "neither init/NAME nor grad/K/NAME"},
      {"grad/99999999999/w", 2, "must have K below"},
  }));
  const SmallReplay replay({{"init/w", {0, 0}}, {name, std::vector<float>(size)}});
  const Finished finished = replay.attempt(2);
  CHECK(finished.code == 2);
  for (const std::string rank : {"rank 0", "rank 1"}) {
    CHECK_HAS(finished.err, rank + ": error: " + replay.trace + ": " + name);
  }
  CHECK_HAS(finished.err, cause);
  CHECK_FALSE(std::filesystem::exists(replay.scratch / "out"));
}

TEST_CASE("bad files and flags end replay with code 2 and the cause") {
  SmallReplay replay({{"init/w", {0}}, {"grad/0/w", {1}}});
  const auto refuses = [&](const Words& options, const std::string& cause) {
    const Finished finished = replay.attempt(2, options);
    CHECK(finished.code == 2);
    CHECK_HAS(finished.err, cause);
  };
  refuses({"--steps", "-1"}, "--steps");
  refuses({"--sets"}, "--sets");
  refuses({"--set", "gradient_clipping"}, "KEY=VALUE");
  refuses({"--set", "zero_optimization.stage=4"}, "zero_optimization.stage");
  refuses({"--load", replay.scratch / "absent"}, "no complete checkpoint");
  refuses({"--save", replay.trace}, "trace");
  std::filesystem::remove(replay.scratch / "metrics");
  std::filesystem::create_directory(replay.scratch / "metrics");
  refuses({}, "metrics: Is a directory");
  std::filesystem::resize_file(replay.trace, std::filesystem::file_size(replay.trace) - 1);
  refuses({}, "truncated");
  write_tensors(replay.trace, {});
  refuses({}, "no init/NAME");
}
