// For programs that start MPI themselves. They must use the MPI that zerort was built with.
#pragma once

#include <mpi.h>

#include <cstdint>

#include "zerort/world.hpp"

namespace zerort {

namespace detail {
/// Takes the communicator as its Fortran handle, so that the library's symbols name no MPI type.
ZERORT_API World world_from_mpi_handle(std::int64_t handle);
}  // namespace detail

/// Collective. The ranks of `communicator`, which zerort duplicates and then leaves alone. Where
/// they span hosts, MPI must have been started with MPI_THREAD_MULTIPLE. Finalising it is up to the
/// program, after its last collective.
inline World world_from_mpi(MPI_Comm communicator) {
  int started = 0;
  int ended = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  if (started == 0 || ended != 0) throw InputError("world_from_mpi() needs MPI to be running");
  return detail::world_from_mpi_handle(MPI_Comm_c2f(communicator));
}

}  // namespace zerort
