// torch_gpt beside gpt, whose arithmetic is separate, and is checked against float64.
#include <cstdlib>

#include "tests/support/child.hpp"
#include "tests/support/metrics.hpp"
#include "tests/torch/runs.hpp"

namespace zerort::test {
namespace {

struct GptRun {
  Finished finished;
  std::string metrics;

  std::vector<double> column(const std::string& name) const { return column_of(metrics, name); }
};

/// Three micro-batches a step, so on two ranks one sits out a round.
GptRun run_gpt(const std::string& program, int ranks, Words flags) {
  const Scratch scratch;
  flags.insert(flags.begin(),
               {ZERORT_BIN_DIR "/" + program, "--config=" ZERORT_SOURCE_DIR "/configs/zero3.json",
                "--set=train_batch_size=6", "--set=train_micro_batch_size_per_gpu=2",
                "--set=zero_optimization.stage3_param_persistence_threshold=0", "--steps=4",
                "--context=8", "--sample=4", "--metrics", scratch / "metrics"});
  Finished finished = run_to_end(launched(ranks, std::move(flags)));
  return {std::move(finished), contents_of(scratch / "metrics")};
}

constexpr const char* kNoExamples = "the examples are not built";
bool has_examples() { return std::filesystem::exists(ZERORT_BIN_DIR "/torch_gpt"); }

TEST_CASE("torch_gpt follows gpt's losses and norms, from scratch and from its own export") {
  if (!has_examples()) SKIP_TEST(kNoExamples);
  const Scratch exported;
  for (Words flags :
       {Words{"--layers=2", "--heads=2", "--width=16"}, Words{"--model", exported.path()}}) {
    flags.emplace_back("--set=bf16.enabled=false");
    const GptRun expected = run_gpt("gpt", 1, flags);
    flags.insert(flags.end(), {"--export", exported.path()});
    const GptRun found = run_gpt("torch_gpt", 2, flags);
    REQUIRE(found.finished.code == 0);
    CHECK_HAS(found.finished.out, "Sample:");
    REQUIRE(found.column("loss").size() == 4);
    for (const char* name : {"loss", "grad_norm"}) {
      CHECK_THAT(found.column(name), Catch::Matchers::Approx(expected.column(name)).epsilon(1e-4));
    }
  }
}

TEST_CASE("torch_gpt gives the same bits at stages 2 and 3 in BF16") {
  if (!has_examples()) SKIP_TEST(kNoExamples);
  const auto at_stage = [](const std::string& stage) {
    return run_gpt("torch_gpt", 2, {"--width=16", "--set=zero_optimization.stage=" + stage});
  };
  const GptRun sharded = at_stage("3");
  CHECK(sharded.column("loss").size() == 4);
  CHECK(sharded.metrics == at_stage("2").metrics);
}

TEST_CASE("torch_gpt refuses a tensor group") {
  if (!has_examples()) SKIP_TEST(kNoExamples);
  const Finished finished =
      run_gpt("torch_gpt", 2, {"--set=tensor_parallel.autotp_size=2"}).finished;
  CHECK(finished.code == 2);
  CHECK_HAS(finished.err, "autotp_size must be 1");
}

}  // namespace
}  // namespace zerort::test
