#include <filesystem>

#include "tests/comm/jobs.hpp"

#define NEED_EXAMPLES()                                    \
  if (!std::filesystem::exists(ZERORT_BIN_DIR "/experts")) \
  SKIP_TEST(                                               \
      "the examples were not "                             \
      "built")

namespace zerort::test {
namespace {

constexpr const char* kExampleConfig = ZERORT_SOURCE_DIR "/configs/zero2.json";

}  // namespace

TEST_CASE("the collectives example finds the same bits on every rank") {
  NEED_EXAMPLES();
  const std::string out = check_succeeds(launched(3, {ZERORT_BIN_DIR "/collectives"}));
  CHECK_HAS(out, "; 0 differ between ranks\nall-reduce");
  CHECK_HAS(out, "the mean rank is 1,");
}

TEST_CASE("the reductions example names each mode") {
  NEED_EXAMPLES();
  const std::string out = check_succeeds(
      launched(3, {ZERORT_BIN_DIR "/reductions", "--config", kExampleConfig, "--elements", "999"}));
  CHECK_HAS(out, "native reduction in fp32, averaged by a pre-multiplied sum\n");
  CHECK_HAS(out, "native reduction in fp16, divided by 2 before the sum\n");
}

TEST_CASE("the experts example learns, with the norm that it works out by hand") {
  NEED_EXAMPLES();
  const std::string out = check_succeeds(
      launched(3, {ZERORT_BIN_DIR "/experts", "--config", kExampleConfig, "--steps", "80"}));
  std::istringstream last_line(out.substr(out.rfind("step")));
  std::string word;
  double loss = 1;
  double norm = 0;
  double by_hand = 1;
  last_line >> word >> word >> word >> loss >> word >> norm >> word >> word >> by_hand;
  CHECK(loss < 0.1);  // The trunk alone cannot get below 1/6.
  CHECK(norm == Approx(by_hand).margin(2e-6));
}

}  // namespace zerort::test
