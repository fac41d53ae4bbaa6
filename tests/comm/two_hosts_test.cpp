#include <filesystem>

#include "tests/comm/jobs.hpp"

namespace zerort::test {

constexpr int kUnavailable = 77;

TEST_CASE("MPI trains gpt on two network namespaces as on one host, with the planned traffic") {
  NEED_MPI();
  if (!std::filesystem::exists(ZERORT_BIN_DIR "/gpt")) SKIP_TEST("the examples were not built");
  const Finished job =
      run_to_end({ZERORT_SOURCE_DIR "/scripts/check-two-hosts.sh", "3", "2", ZERORT_BIN_DIR});
  if (job.code == kUnavailable) SKIP_TEST(job.err);
  INFO(job.out << job.err);
  CHECK(job.code == 0);
  CHECK_HAS(job.out, "ordered has one host's bits");
}

TEST_CASE("libfabric gives one host's bits, and names a killed rank and a cut link") {
  NEED_LIBFABRIC();
  if (!std::filesystem::exists(ZERORT_BIN_DIR "/resumable_job")) SKIP_TEST("the job was not built");
  const Finished job = run_to_end(
      {ZERORT_SOURCE_DIR "/scripts/check-launchers.sh", ZERORT_BIN_DIR, "zerort", "variables"});
  if (job.code == kUnavailable) SKIP_TEST(job.err);
  INFO(job.out << job.err);
  CHECK(job.code == 0);
  CHECK_HAS(job.out, "a cut link ends all four");
}

}  // namespace zerort::test
