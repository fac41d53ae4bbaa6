#include "tests/support/check.hpp"
#include "tests/support/child.hpp"

using namespace zerort::test;

TEST_CASE("gpt saves on SIGTERM and on Ctrl-C, and resumes with the unbroken run's losses") {
  const Scratch scratch;
  const auto gpt = [&](int ranks, const std::string& name, const std::string& steps) {
    // The schedule is fixed, so that the first runs need not know where the last will end.
    set_contents(scratch / "config.json", R"({"bf16": {"enabled": true}, "train_batch_size": 3,
        "train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3},
        "optimizer": {"type": "AdamW"}, "scheduler": {"type": "WarmupLR"}})");
    return launched(ranks, {ZERORT_BIN_DIR "/gpt", "--config", scratch / "config.json", "--steps",
                            steps, "--layers=1", "--heads=1", "--width=8", "--context=4",
                            "--sample=0", "--save-every=3", "--checkpoints", scratch / name,
                            "--metrics", scratch / (name + ".jsonl")});
  };
  const auto steps_done = [&] {
    return std::ranges::count(contents_of(scratch / "broken.jsonl"), '\n');
  };

  for (const int signal : {SIGTERM, SIGINT}) {
    const auto before = steps_done();
    Child job(gpt(2, "broken", "1000000"));
    REQUIRE(eventually([&] { return steps_done() > before + 4; }));
    // A scheduler signals the launcher, and a terminal the whole group.
    ::kill(signal == SIGTERM ? job.pid() : -job.pid(), signal);
    CHECK(job.wait() == 0);
    CHECK_HAS(job.out(), "Stopped after step " + std::to_string(steps_done()) + ",");
  }
  const std::string last = std::to_string(steps_done() + 3);
  CHECK_HAS(run_to_end(gpt(3, "broken", last)).out, "Resuming from");
  REQUIRE(run_to_end(gpt(1, "unbroken", last)).code == 0);
  CHECK(contents_of(scratch / "broken.jsonl") == contents_of(scratch / "unbroken.jsonl"));
  CHECK(names_in(scratch / "broken").size() == 2);
}

TEST_CASE("gpt goes on after periodic saves fail, and makes its last one") {
  const Scratch scratch;
  set_contents(scratch / "config.json", R"({"train_batch_size": 2})");
  std::filesystem::create_directory(scratch / "saved");
  // A save cannot take a name that a dangling link has.
  for (const char* name : {"saved/step-00000002", "saved/step-00000004"}) {
    std::filesystem::create_symlink("nowhere", scratch / name);
  }
  const Finished run =
      run_to_end(launched(2, {ZERORT_BIN_DIR "/gpt", "--config", scratch / "config.json",
                              "--steps=5", "--layers=1", "--heads=1", "--width=8", "--context=4",
                              "--sample=0", "--save-every=2", "--checkpoints", scratch / "saved"}));
  CHECK(run.code == 0);
  CHECK_HAS(run.err, "an earlier background save failed");
  CHECK(std::filesystem::exists(scratch / "saved/step-00000005/manifest.json"));
}
