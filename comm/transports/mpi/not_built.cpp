#include "base/fail.hpp"
#include "comm/transports/mpi/join.hpp"
#include "zerort/world.hpp"

namespace zerort {

bool built_with_mpi() { return false; }

std::shared_ptr<Transport> join_mpi_job(std::string_view variable, int size) {
  fail<CommunicationError>(
      "{} is {}, but zerort was built without MPI; use `zerort launch`, torchrun or srun, or build "
      "with -DZERORT_MPI=ON",
      variable, size);
}

namespace detail {

ZERORT_API World world_from_mpi_handle(std::int64_t /*handle*/) {
  fail<CommunicationError>("zerort was built without MPI; build it with -DZERORT_MPI=ON");
}

}  // namespace detail
}  // namespace zerort
