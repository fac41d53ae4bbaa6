// Jobs that other launchers start, by the variables that their manuals list. The real torchrun and
// Slurm are for scripts/check-launchers.sh.
#include "comm/world/environment.hpp"
#include "tests/comm/jobs.hpp"

namespace zerort::test {
namespace {

constexpr const char* kAsTask =
    "SLURM_PROCID=$r SLURM_STEP_NUM_TASKS=$n SLURM_JOB_ID=7 SLURM_STEP_ID=0 ";
constexpr const char* kAsRank = "RANK=$r WORLD_SIZE=$n ";

Finished run_side_by_side(const std::string& hosts, const char* part,
                          const std::string& prefix = kAsRank) {
  const ReservedPort port;
  return run_to_end(side_by_side(port, hosts, {ZERORT_COMM_RANKS, "environment", part}, prefix));
}

/// Each rank's host and local rank, or the job's errors.
std::string places_of(const std::string& hosts, const std::string& prefix = kAsRank) {
  const Finished job = run_side_by_side(hosts, "hosts", prefix);
  return job.code == 0 ? job.out : job.err;
}

/// One rank on each of two network namespaces. `prefix` is shell text that goes before it.
Finished run_on_two_hosts(const std::string& prefix) {
  return run_to_end({"env", "LAUNCHER=variables", ZERORT_SOURCE_DIR "/scripts/two-hosts.sh", "1",
                     "sh", "-c", prefix + R"( "$0" environment hosts)", ZERORT_COMM_RANKS});
}

int times_in(const std::string& text, const std::string& part) {
  int times = 0;
  for (std::size_t at = 0; (at = text.find(part, at)) != std::string::npos; ++at) ++times;
  return times;
}

}  // namespace

TEST_CASE("RANK and WORLD_SIZE join the ranks of one host without libfabric") {
  CHECK(places_of("aaa", kAsRank + std::string("FI_PROVIDER=none")) == "0.0 0.1 0.2 ");
  CHECK(places_of("aa", kAsRank + std::string("LOCAL_RANK=$((1 - r))")) == "0.1 0.0 ");
}

TEST_CASE("srun's tasks join, unless they are torchrun's agents or a batch script") {
  CHECK(places_of("aa", kAsTask) == "0.0 0.1 ");
  CHECK(places_of("aaa", kAsRank + std::string("TORCHELASTIC_RUN_ID=none PMI_SIZE=2 "
                                               "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0")) ==
        "0.0 0.1 0.2 ");
  CHECK(places_of("a", "SLURM_PROCID=0 SLURM_NTASKS=4") == "0.0 ");
  CHECK(places_of("a", "RANK=-1 WORLD_SIZE=1") == "0.0 ");
  CHECK(places_of("aa", "RANK=0 WORLD_SIZE=1 SLURM_PROCID=$r SLURM_STEP_NUM_TASKS=$n") ==
        "0.0 0.1 ");
}

TEST_CASE("the first of Slurm's nodes is read from its compressed list") {
  CHECK(first_of_node_list("gpu7") == "gpu7");
  CHECK(first_of_node_list("b,a[1-2]") == "b");
  CHECK(first_of_node_list("n[01-03,7],m5") == "n01");
  CHECK(first_of_node_list("rack[3,5]-n[10-12].ib") == "rack3-n10.ib");
  CHECK_HAS(error_of<InputError>([] { first_of_node_list("n[1-"); }), "lacks a ]");
}

TEST_CASE("zerort launch joins its hosts by torchrun's flags, or by srun's variables") {
  NEED_LIBFABRIC();
  const std::string launch = ZERORT_BIN_DIR "/zerort launch --nproc_per_node=2 ";
  CHECK(places_of("aa", launch + "--nnodes $n --node-rank $r --master-addr 127.0.0.1 "
                                 "--master-port $MASTER_PORT") == "0.0 0.1 1.0 1.1 ");
  CHECK(places_of("aa", kAsTask + launch) == "0.0 0.1 1.0 1.1 ");
  CHECK(places_of("aa", kAsTask + launch + "--nnodes 1") == "0.0 0.1 0.0 0.1 ");
}

TEST_CASE("zerort launch turns away a host with another --rdzv-id") {
  const std::string errors = places_of(
      "aa", "ZERORT_MEETING_TIMEOUT=$((r ? 60 : 3)) " ZERORT_BIN_DIR
            "/zerort launch -n 1 --nnodes 2 "
            "--node-rank $r --master-addr 127.0.0.1 --master-port $MASTER_PORT --rdzv-id job$r");
  CHECK_HAS(errors, "it belongs to the job 'job1', and this is 'job0'");
}

TEST_CASE("ranks of two launchers with one number are refused on every rank") {
  // Of each second host, one rank comes.
  const std::string errors =
      places_of("aaa", ZERORT_BIN_DIR
                "/zerort launch -n 2 --nnodes 2 --node-rank $((r > 0)) "
                "--master-addr 127.0.0.1 --master-port $MASTER_PORT "
                R"(sh -c '[ $ZERORT_RANK = $0 ] || exec "$@"' $((r + 1 - 2 * !r)))");
  CHECK(times_in(errors, "ranks 2 and 3 should have one `zerort launch`") == 4);
}

TEST_CASE("an address with a port or a scheme is refused at once") {
  for (const std::string address : {"127.0.0.1:29500", "tcp://127.0.0.1", "[::1]"}) {
    CHECK_HAS(places_of("aa", kAsRank + ("MASTER_ADDR='" + address + "'")),
              "MASTER_ADDR is " + address + "; it must be a host's name or address alone");
  }
  CHECK_NOTHROW(check_host("MASTER_ADDR", "::1"));
}

TEST_CASE("zerort launch does not wait for srun's other tasks on its own node") {
  const std::string launch = ZERORT_BIN_DIR "/zerort launch -n 2 ";
  const std::string tasks = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NUM_NODES=";
  CHECK(places_of("a", tasks + "1 " + launch) == "0.0 0.1 ");
  CHECK_HAS(places_of("a", tasks + "2 " + launch), "give it --ntasks-per-node 1");
}

TEST_CASE("ranks in user and process namespaces of their own share memory, and see a death") {
  if (run_to_end({"env", "unshare", "--map-root-user", "--pid", "--fork", "true"}).code != 0) {
    SKIP_TEST("this system gives no namespaces");
  }
  // Each is process 2 there, since process 1 could not kill itself.
  const std::string apart =
      kAsRank + std::string(R"(unshare --map-root-user --pid --fork sh -c '"$@"; exit $?' -)");
  CHECK(places_of("aaa", apart) == "0.0 0.1 0.2 ");
  CHECK(times_in(run_side_by_side("aaa", "kill", apart).err, "rank 2 died while") == 2);
}

TEST_CASE("one ZERORT_HOST joins ranks that are in different network namespaces") {
  const Finished job = run_on_two_hosts("ZERORT_HOST=one");
  if (job.code == 77) SKIP_TEST(job.err);
  INFO(job.err);
  CHECK(job.out == "0.0 0.1 ");
}

TEST_CASE("an empty variable is as good as none") {
  NEED_LIBFABRIC();
  const Finished job =
      run_on_two_hosts("ZERORT_HOST= ZERORT_INTERFACE= ZERORT_MEETING= ZERORT_MEETING_TIMEOUT=60");
  if (job.code == 77) SKIP_TEST(job.err);
  INFO(job.err);
  CHECK(job.out == "0.0 1.0 ");
}

TEST_CASE("hosts that meet, but that libfabric cannot connect, are told why") {
  NEED_LIBFABRIC();
  const Finished looped = run_on_two_hosts("ZERORT_INTERFACE=lo");
  if (looped.code == 77) SKIP_TEST(looped.err);
  CHECK(times_in(looped.err, "would use the loopback, where rank 1 cannot reach it") == 2);

  const Finished cut_off = run_on_two_hosts(
      "ip link add name side type veth peer name end && ip address add 10.0.1.1$RANK/24 dev side "
      "&& "
      "ip link set side up && ip link set end up && "
      "until ip link show side | grep -q 'state UP'; do sleep 0.02; done; "
      "ZERORT_INTERFACE=side ZERORT_MEETING_TIMEOUT=3");
  CHECK_HAS(cut_off.err, "did not connect rank 0 to rank 1 within 3 s (ZERORT_MEETING_TIMEOUT)");
}

TEST_CASE("a rank 0 on the wrong host is told so") {
  const Finished job = run_on_two_hosts("[ $RANK = 0 ] || RANK=0");
  if (job.code == 77) SKIP_TEST(job.err);
  CHECK_HAS(job.err, "cannot listen at first:29500, which is not an address of its host");
}

TEST_CASE("world_from_nccl joins several hosts, over a stand-in for NCCL") {
  NEED_LIBFABRIC();
  if (std::string_view(ZERORT_NCCL_RANKS).empty()) SKIP_TEST("zerort was built without CUDA");
  const ReservedPort port;
  CHECK(check_succeeds(side_by_side(port, "aabb", {ZERORT_NCCL_RANKS})) == "0 0 1 1 sum to 6");
}

TEST_CASE("libfabric: a rank that is alone on its host is named when it dies, and not when late") {
  NEED_LIBFABRIC();
  CHECK(times_in(run_side_by_side("aab", "kill").err, "rank 2 died or was cut off") == 2);
  CHECK(run_side_by_side("ab", "late").code == 0);
}

TEST_CASE("libfabric: an error on one host ends the others, who quote it") {
  NEED_LIBFABRIC();
  CHECK(times_in(run_side_by_side("aab", "throw").err,
                 "rank 2's last error was: the data ran out") == 2);
}

TEST_CASE("libfabric leaves the program's signal handlers in place") {
  NEED_LIBFABRIC();
  CHECK(run_side_by_side("ab", "handler").code == 0);
}

TEST_CASE("a network that one rank cannot open is an error on all") {
  const std::string errors = places_of("ab", kAsRank + std::string("ZERORT_INTERFACE=lo${r#0}"));
  CHECK(times_in(errors, built_with_libfabric() ? "rank 1: ZERORT_INTERFACE is lo1, but"
                                                : "built without libfabric") == 2);
}

}  // namespace zerort::test
