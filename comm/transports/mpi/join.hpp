#pragma once

#include <memory>
#include <string_view>

#include "comm/transport.hpp"

namespace zerort {

bool built_with_mpi();

/// Collective. Joins the `size` ranks that mpirun or srun announced in the environment's
/// `variable`. Starts MPI unless the program has, and only then ends it when the process exits.
std::shared_ptr<Transport> join_mpi_job(std::string_view variable, int size);

}  // namespace zerort
