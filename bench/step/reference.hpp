#pragma once

#include <optional>
#include <vector>

#include "workload.hpp"

namespace bench {

/// Collective. Trains a plain float64 AdamW on the same gradients, and compares every master with
/// it, so that no work can have been skipped. `steps` are the engine's results, for their rates.
/// Returns the error over the distance moved, or nothing for a config that it has no model of.
std::optional<double> error_against_reference(zerort::Engine& engine, const zerort::Config& config,
                                              const std::vector<TensorShape>& tensors,
                                              const std::vector<zerort::Parameter>& parameters,
                                              const Table& table,
                                              const std::vector<zerort::StepResult>& steps);

/// Collective. Throws unless each unit's scope shows its masters, rounded, so that no cast or
/// gather can have been skipped. For an engine on the CPU.
void check_scopes(zerort::Engine& engine, const Network& network);

}  // namespace bench
