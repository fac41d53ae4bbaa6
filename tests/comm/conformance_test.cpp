// One suite, in ranks/, on every transport. A job of 8 also runs it on groups of 1 to 7.
#include "tests/comm/jobs.hpp"

namespace zerort::test {
namespace {

void check_conformance(const std::function<Words(Words)>& start, const std::string& join) {
  for (const char* part : {"collectives", "failures"}) {
    INFO(part);
    check_succeeds(start({ZERORT_COMM_RANKS, join, part}));
  }
}

void check_conformance_on(const std::string& hosts, const std::string& join = "environment") {
  check_conformance([&](Words command) { return under_mpirun(hosts, std::move(command)); }, join);
}

}  // namespace

TEST_CASE("threads conform") { check_conformance(std::identity(), "threads=8"); }

TEST_CASE("two threads, which spin, conform") { check_conformance(std::identity(), "threads=2"); }

TEST_CASE("a lone process conforms") { check_conformance(std::identity(), "environment"); }

TEST_CASE("launched processes conform") {
  check_conformance([](Words command) { return launched(8, std::move(command)); }, "environment");
}

TEST_CASE("ranks joined by a callback conform") {
  check_conformance(std::identity(), "callback=8");
}

TEST_CASE("libfabric conforms with uneven hosts whose ranks interleave") {
  NEED_LIBFABRIC();
  const ReservedPort port;
  check_conformance([&](Words command) { return side_by_side(port, "aabcb", std::move(command)); },
                    "environment");
}

TEST_CASE("MPI conforms with every rank on a host of its own") {
  NEED_MPI();
  check_conformance_on("abcdefgh");
}

TEST_CASE("MPI conforms with uneven hosts whose ranks interleave") {
  NEED_MPI();
  check_conformance_on("aaabcbab");
}

TEST_CASE("MPI conforms on a communicator of the program's") {
  NEED_MPI();
  check_conformance_on("aaaabb", "mpi_comm");
}

}  // namespace zerort::test
