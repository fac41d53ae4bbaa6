#include "comm/reduction/reduction_method.hpp"
#include "tests/comm/jobs.hpp"

namespace zerort::test {

TEST_CASE("every reduction matches float64 on one host") {
  for (const char* join : {"threads=1", "threads=3"}) {
    check_succeeds({ZERORT_COMM_RANKS, join, "reductions"});
  }
}

TEST_CASE("every reduction matches float64 over MPI, and sends what was planned") {
  NEED_MPI();
  for (const char* hosts : {"abc", "aabb", "ababa"}) {
    INFO(hosts);
    check_succeeds(under_mpirun(hosts, {ZERORT_COMM_RANKS, "environment", "reductions"}));
  }
}

TEST_CASE("every reduction matches float64 over libfabric, and sends what was planned") {
  NEED_LIBFABRIC();
  const ReservedPort port;
  check_succeeds(side_by_side(port, "aabb", {ZERORT_COMM_RANKS, "environment", "reductions"}));
}

TEST_CASE("auto is hierarchical only where both levels have something to add") {
  const auto algorithm = [](Topology topology) { return ReductionMethod({}, topology).algorithm; };
  CHECK(algorithm({8, 1}) == ReductionAlgorithm::ordered);
  CHECK(algorithm({8, 8}) == ReductionAlgorithm::ordered);
  CHECK(algorithm({8, 2}) == ReductionAlgorithm::hierarchical);
}

TEST_CASE("a rank's traffic on four hosts of eight is as worked out on paper") {
  using Bytes = std::pair<std::int64_t, std::int64_t>;
  constexpr std::int64_t kShare = std::int64_t{1} << 30;
  const auto in_quarter_shares = [](Traffic traffic) {
    return Bytes(traffic.within_hosts / (kShare / 4), traffic.between_hosts / (kShare / 4));
  };
  const auto quarters = [&](ReductionAlgorithm algorithm, DeviceKind device = DeviceKind::cpu) {
    Settings settings{.dtype = DType::bf16, .zero = {.stage = 2}, .reduction = {algorithm}};
    settings.device = device;
    return in_quarter_shares(reduction_traffic(settings, {32, 4}, 32 * kShare));
  };
  CHECK(quarters(ReductionAlgorithm::ordered) == Bytes(4 * 7 * 2, 4 * 24 * 2));
  CHECK(quarters(ReductionAlgorithm::hierarchical) == Bytes(4 * 28 * 2, 4 * 3 * 4));
  CHECK(quarters(ReductionAlgorithm::native) == Bytes(4 * 7 * 2, 4 * 24 * 2));
  CHECK(quarters(ReductionAlgorithm::native, DeviceKind::cuda) == Bytes(7 * 31, 31));
  CHECK(in_quarter_shares(gather_traffic(DType::bf16, {32, 4}, 32 * kShare)) ==
        Bytes(4 * 28 * 2, 4 * 3 * 2));
}

}  // namespace zerort::test
