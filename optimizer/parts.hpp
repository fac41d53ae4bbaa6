#pragma once

#include "comm/communicator.hpp"
#include "memory/model_state.hpp"
#include "optimizer/update_kernels.hpp"

namespace zerort {

/// What the optimizer builds on. It all outlives the optimizer.
struct OptimizerParts {
  const Settings& settings;
  const ModelSpec& model;
  const Plan& plan;
  const ModelState& state;
  Device& device;
  Kernels& kernels;
  UpdateKernels& updates;
  /// Of the data-parallel group.
  Communicator& communicator;
  Connect connect;
  /// The whole world, with the tensor index varying fastest.
  Transport& everyone;
};

}  // namespace zerort
