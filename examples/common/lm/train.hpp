#pragma once

#include <zerort/zerort.hpp>

#include "common/lm/job.hpp"
#include "common/lm/network.hpp"

namespace lm {

/// Collective. The training loop, from wherever the engine stands to the job's last step. Returns
/// false if a signal stopped it before that.
bool train(const zerort::World& world, const Job& job, Network& network);

}  // namespace lm
