#include "tests/support/check.hpp"
#include "tests/support/child.hpp"

namespace zerort::test {

TEST_CASE("launch hands everything after the program to it untouched") {
  const Finished run = run_to_end(
      launched(1, {"printf", "<%s>", "--help", "-n", "3", "--", "check", "[a,b]", "", "++"}));
  CHECK(run.code == 0);
  CHECK(run.out == "<--help><-n><3><--><check><[a,b]><><++>");
  CHECK(run_to_end(launched(2, {"--", "echo", "rank"})).out == "rank\nrank\n");
}

TEST_CASE("launch exits as its program did, or with 2 for bad arguments") {
  CHECK(run_to_end(launched(2, {"sh", "-c", "exit 7"})).code == 7);
  CHECK(run_to_end(launched(2, {})).code == 2);
  CHECK(run_to_end(launched(0, {"true"})).code == 2);
  CHECK(run_to_end(launched(1, {"--rank", "true"})).code == 2);
  CHECK(run_to_end({ZERORT_BIN_DIR "/zerort", "launch", "true"}).code == 2);
  CHECK(run_to_end({ZERORT_BIN_DIR "/zerort", "launch", "-n"}).code == 2);
}

}  // namespace zerort::test
