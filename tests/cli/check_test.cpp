#include <algorithm>
#include <filesystem>

#include "tests/support/check.hpp"
#include "tests/support/child.hpp"

namespace zerort::test {
namespace {

Finished run_zerort(Words arguments) {
  arguments.insert(arguments.begin(), ZERORT_BIN_DIR "/zerort");
  return run_to_end(std::move(arguments));
}

Finished check_text(std::string_view config, Words options = {}) {
  const Scratch scratch;
  set_contents(scratch / "ds.json", config);
  options.insert(options.begin(), {"check", scratch / "ds.json"});
  return run_zerort(std::move(options));
}

}  // namespace

TEST_CASE("the command exits 0 for help, and 2 for bad arguments") {
  CHECK(run_zerort({"--help"}).code == 0);
  CHECK_HAS(run_zerort({"check", "--help"}).out, "--ranks");
  CHECK_HAS(run_zerort({"--version"}).out, "zerort ");
  CHECK(run_zerort({}).code == 2);
  CHECK(run_zerort({"chekc"}).code == 2);
  CHECK(run_zerort({"check", "absent.json"}).code == 2);
  CHECK(check_text("{}", {"--ranks", "0"}).code == 2);
  CHECK(check_text("{}", {"--set", "gradient_clipping"}).code == 2);
}

TEST_CASE("check reports a bad value on standard error alone") {
  const Finished run = check_text("zero_optimization: {stage: 4}", {"--json"});
  CHECK(run.code == 2);
  CHECK(run.out.empty());
  CHECK_HAS(run.err, "ds.json:1: zero_optimization.stage is 4");
}

TEST_CASE("check takes the number of ranks from the batch sizes unless it is given") {
  const std::string two = "train_batch_size: 64\ntrain_micro_batch_size_per_gpu: 4\n";
  const std::string three = two + "gradient_accumulation_steps: 2";
  CHECK_HAS(check_text(three).out, "on 8 ranks");
  CHECK(check_text(three, {"--ranks", "4"}).code == 2);
  CHECK_HAS(check_text(two, {"--ranks", "4", "--json"}).out, "\"gradient_accumulation_steps\": 4");
  CHECK_HAS(check_text(two, {"--ranks", "3"}).out, "2 of 3 ranks are idle in the last round");
}

TEST_CASE("check lists a value with no default as left to the program") {
  const std::string config = "scheduler: {type: 'WarmupCosineLR'}";
  const Finished run = check_text(config);
  CHECK(run.code == 0);
  CHECK_HAS(run.out, "total_num_steps has no default, and is left to the program");
  const Finished set = check_text(config, {"--set", "scheduler.params.total_num_steps=5e3", "--set",
                                           "optimizer.params.betas=[0.5, 0.75]", "--json"});
  CHECK_HAS(set.out, "\"total_num_steps\": 5000");
  CHECK_HAS(set.out, "0.75");
}

TEST_CASE("the committed schema and reference page are current") {
  CHECK(run_zerort({"schema"}).out == contents_of(ZERORT_SOURCE_DIR "/configs/config.schema.json"));
  CHECK(run_zerort({"keys"}).out == contents_of(ZERORT_SOURCE_DIR "/docs/config-keys.md"));
}

TEST_CASE("the project's configs check without a warning") {
  for (const std::string stage : {"1", "2", "3"}) {
    const Finished run =
        run_zerort({"check", ZERORT_SOURCE_DIR "/configs/zero" + stage + ".json", "--json"});
    CHECK_HAS(run.out, "\"stage\": " + stage);
    CHECK(run.err.find("warning") == std::string::npos);
  }
}

TEST_CASE("a group's size is checked against the ranks, if they are given") {
  const std::string text =
      R"({"zero_optimization": {"stage": 3}, "zerort": {"sharding": {"weights": 3}}})";
  CHECK(check_text(text, {}).code == 0);
  CHECK(check_text(text, {"--ranks", "6"}).code == 0);
  CHECK_HAS(check_text(text, {"--ranks", "4"}).err, "weights is 3; it must divide");
}

TEST_CASE("public configs resolve to a fixed point, unless they ask for a refused feature") {
  const std::filesystem::path folder = ZERORT_SOURCE_DIR "/../shared/deepspeed-configs";
  if (!std::filesystem::exists(folder)) SKIP_TEST("the public configs are absent");
  for (const auto& file : std::filesystem::directory_iterator(folder)) {
    if (file.path().extension() != ".json") continue;
    CAPTURE(file.path());
    const std::string text = contents_of(file.path());
    const bool refused = std::ranges::any_of(
        Words{"zenflow", "itAdam"},
        [&](const std::string& feature) { return text.find(feature) != std::string::npos; });
    const Finished run = check_text(text, {"--json"});
    CHECK(run.code == (refused ? 2 : 0));
    if (refused) continue;
    CHECK(run.out.find("\"auto\"") == std::string::npos);
    CHECK(check_text(run.out, {"--json"}).out == run.out);
  }
}

}  // namespace zerort::test
