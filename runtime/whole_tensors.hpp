// Moving whole tensors between the host and their owners' pieces. Each call is collective, except
// for a rank-local parameter.
#pragma once

#include <span>

#include "runtime/runtime.hpp"

namespace zerort {

/// Runs each parameter's `init`, one tensor at a time.
void initialize_weights(Runtime& runtime);
/// After masters or frozen pieces were changed on the reduction stream: remakes every rank's
/// weights from them. No rank may be using its weights.
void refresh_weights(Runtime& runtime, const std::vector<std::size_t>& parameters);

void read_tensor(Runtime& runtime, Parameter parameter, Field field, std::span<float> values);
void write_tensor(Runtime& runtime, Parameter parameter, Field field,
                  std::span<const float> values);

}  // namespace zerort
