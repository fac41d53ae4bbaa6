// Whether the folders that a job offloads to can serve it. Both calls are collective, and do
// nothing for a job that has no files.
#pragma once

#include "base/log.hpp"
#include "runtime/planning/estimate.hpp"

namespace zerort {

/// Throws InputError on every rank for a path that is no folder, and warns of one that is in
/// memory. Makes them absolute, since files are also made later.
void check_offload_paths(Settings& settings, Transport& everyone, const Log& log);

/// Throws MemoryError on every rank if the plans of a host's ranks come to more than a disk has
/// free.
void check_disk_space(const Settings& settings, const Estimate& planned, Transport& everyone);

}  // namespace zerort
