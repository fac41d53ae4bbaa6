#pragma once

#include <string>
#include <vector>

namespace zerort {

/// Runs `command` as `ranks` processes on this host. Returns the exit status of the first to fail
/// (128 plus the signal, if one killed it), or 0. Throws InputError if it cannot be run.
int launch(int ranks, const std::vector<std::string>& command);

}  // namespace zerort
