// The gpt program, as a user runs it.
#include <algorithm>

#include "tests/gpt/runs.hpp"
#include "tests/support/child.hpp"

namespace gpt::test {
namespace {

using zerort::test::launched;
using zerort::test::run_to_end;
using zerort::test::Words;

Words gpt_command(const std::string& config, const Words& more) {
  Words words{ZERORT_BIN_DIR "/gpt", "--config",   config,       "--layers=2",
              "--heads=2",           "--width=16", "--context=8"};
  words.insert(words.end(), more.begin(), more.end());
  return words;
}

const std::string kZero3 = ZERORT_SOURCE_DIR "/configs/zero3.json";

}  // namespace

TEST_CASE("two processes train on the project's text as one thread does, and print a sample") {
  const Scratch scratch;
  const std::string metrics = scratch / "metrics.jsonl";
  const auto [code, out, err] =
      run_to_end(launched(2, gpt_command(kZero3, {"--steps=5", "--metrics", metrics})));
  CAPTURE(err);
  REQUIRE(code == 0);
  CHECK_HAS(out, "step 5/5  loss 5.");
  CHECK_HAS(out, "tokens/s");
  CHECK_HAS(out, " left\nstep 5/5");
  CHECK(out.size() > out.find("Sample:") + 300);
  CHECK(read_file(metrics) == run(1, shipped_config("zero2.json")).metrics);
}

TEST_CASE("bad data ends a job with exit code 2 and the cause") {
  const auto [code, out, err] = run_to_end(launched(2, gpt_command(kZero3, {"--data=absent.txt"})));
  CHECK(code == 2);
  CHECK_HAS(err, "cannot read absent.txt");
}

}  // namespace gpt::test
