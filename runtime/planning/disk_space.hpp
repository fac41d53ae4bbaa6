// Whether the folders that a job offloads to can serve it. Both calls are collective, and do
// nothing for a job that has no files.
#pragma once

#include "runtime/planning/estimate.hpp"

namespace zerort {

/// Throws InputError on every rank for a path that is no folder. Warns of one that is in memory.
void check_offload_paths(const Settings& settings, Transport& everyone, const Log& log);

/// Throws MemoryError on every rank if the plans of a host's ranks come to more than a disk has
/// free.
void check_disk_space(const Settings& settings, const Estimate& planned, Transport& everyone);

}  // namespace zerort
