// One micro-batch, played against the engine's pools with addresses in place of memory.
#pragma once

#include <cstdint>

#include "memory/plan.hpp"

namespace zerort {

/// The bytes that the pool of gradient buffers grows to.
std::int64_t rehearse_gradients(const Settings& settings, const ModelSpec& model, const Plan& plan,
                                bool overlap);

struct Gathers {
  std::int64_t pool_bytes = 0;
  /// Of all the gathers together.
  std::int64_t gathered_bytes = 0;
};

Gathers rehearse_gathers(const Settings& settings, const ModelSpec& model, const Plan& plan,
                         bool overlap);

}  // namespace zerort
