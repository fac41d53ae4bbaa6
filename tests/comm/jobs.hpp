// Starting comm_ranks, or any other program, as a job.
#pragma once

#include <string>

#include "tests/support/check.hpp"
#include "tests/support/child.hpp"

#define NEED_MPI() \
  if (std::string_view(ZERORT_MPIRUN).empty()) SKIP_TEST("zerort was built without MPI")

namespace zerort::test {

/// `command` under mpirun, with a rank for each letter of `hosts`, which names its host.
inline Words under_mpirun(const std::string& hosts, Words command) {
  command.insert(
      command.begin(),
      {"env", "HOSTS=" + hosts, "OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
       "OMPI_MCA_rmaps_base_oversubscribe=1", "OMPI_MCA_pml=ob1", "OMPI_MCA_btl=self,vader",
       "OMPI_MCA_oob_tcp_if_include=lo", "OMPI_MCA_odls_base_sigkill_timeout=0", ZERORT_MPIRUN,
       "-n", std::to_string(hosts.size())});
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
