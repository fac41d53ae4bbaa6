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

TEST_CASE("launch numbers a host's ranks by torchrun's flags, and names what they lack") {
  const auto on_second_host = [](Words flags) {
    flags.insert(flags.end(), {"sh", "-c", "echo $ZERORT_RANK/$ZERORT_WORLD_SIZE $ZERORT_MEETING"});
    return run_to_end(launched(1, flags));
  };
  CHECK(on_second_host({"--nnodes", "3", "--node_rank=1", "--master-addr", "head"}).out ==
        "1/3 head:29500\n");
  CHECK_HAS(on_second_host({"--nnodes", "3", "--master-addr", "head"}).err, "--node-rank must say");
  CHECK_HAS(on_second_host({"--nnodes", "3", "--node-rank", "1"}).err, "--master-addr must name");
  CHECK_HAS(on_second_host({"--node-rank", "1"}).err, "--node-rank is 1, but --nnodes is 1");
  CHECK_HAS(on_second_host({"--master-addr", "head:1"}).err, "--master-addr is head:1; it must be");
  CHECK_HAS(on_second_host({"--standalone", "--nnodes", "1"}).err, "not expected: --standalone");
}

TEST_CASE("launch takes its meeting from ZERORT_MEETING, unless that is empty") {
  const auto meeting = [](const std::string& chosen, Words flags) {
    flags.insert(flags.end(), {"--nnodes=2", "--node-rank=1", "printenv", "ZERORT_MEETING"});
    Words command = launched(1, flags);
    command.insert(command.begin(), {"env", "ZERORT_MEETING=" + chosen});
    return run_to_end(command).out;
  };
  CHECK(meeting("other:7", {}) == "other:7\n");
  CHECK(meeting("other:7", {"--master-addr", "head"}) == "other:7\n");
  CHECK(meeting("", {"--master-addr", "head"}) == "head:29500\n");
}

}  // namespace zerort::test
