// Starting comm_ranks, or any other program, as a job.
#pragma once

#include <netinet/in.h>

#include <string>

#include "comm/transports/libfabric/libfabric_network.hpp"
#include "tests/support/check.hpp"
#include "tests/support/child.hpp"

#define NEED_MPI() \
  if (std::string_view(ZERORT_MPIRUN).empty()) SKIP_TEST("zerort was built without MPI")

#define NEED_LIBFABRIC() \
  if (!built_with_libfabric()) SKIP_TEST("zerort was built without libfabric")

namespace zerort::test {

/// A port of 127.0.0.1 that the system gives to nobody else, though rank 0 may listen on it.
class ReservedPort {
 public:
  ReservedPort() {
    const int on = 1;
    setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t bytes = sizeof address;
    REQUIRE(bind(socket_, reinterpret_cast<sockaddr*>(&address), bytes) == 0);
    getsockname(socket_, reinterpret_cast<sockaddr*>(&address), &bytes);
    number = ntohs(address.sin_port);
  }
  ReservedPort(const ReservedPort&) = delete;
  ~ReservedPort() { close(socket_); }

  int number = 0;

 private:
  int socket_ = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
};

/// `command` once for each letter of `hosts`, which names its host, with no launcher to end it.
/// `prefix` is shell text that goes before it, in which $r is its number and $n their count.
inline Words side_by_side(const ReservedPort& port, const std::string& hosts, Words command,
                          const std::string& prefix = "RANK=$r WORLD_SIZE=$n") {
  const std::string script =
      "n=${#0}; for ((r = 0; r < n; ++r)); do ZERORT_HOST=${0:r:1} " + prefix +
      R"( "$@" & all+=($!); done; for each in ${all[@]}; do wait $each || failed=1; done; exit $failed)";
  command.insert(command.begin(),
                 {"env", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=" + std::to_string(port.number),
                  "ZERORT_MEETING_TIMEOUT=60", "ZERORT_INTERFACE=lo", "bash", "-c",
                  "failed=0; " + script, hosts});
  return command;
}

/// `command` under mpirun, with a rank for each letter of `hosts`, which names its host.
inline Words under_mpirun(const std::string& hosts, Words command) {
  command.insert(
      command.begin(),
      {"env", "HOSTS=" + hosts, "ZERORT_INTERFACE=lo", "OMPI_ALLOW_RUN_AS_ROOT=1",
       "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1", "OMPI_MCA_rmaps_base_oversubscribe=1",
       "OMPI_MCA_pml=ob1", "OMPI_MCA_btl=self,vader", "OMPI_MCA_oob_tcp_if_include=lo",
       "OMPI_MCA_odls_base_sigkill_timeout=0", ZERORT_MPIRUN, "-n", std::to_string(hosts.size())});
  return command;
}

/// Its standard output.
inline std::string check_succeeds(const Words& command) {
  const Finished job = run_to_end(command);
  INFO(job.out << job.err);
  CHECK(job.code == 0);
  return job.out;
}

/// Its standard error.
inline std::string check_fails(const Words& command) {
  const Finished job = run_to_end(command);
  INFO(job.out << job.err);
  CHECK(job.code != 0);
  return job.err;
}

}  // namespace zerort::test
