#pragma once

#include <zerort/zerort.hpp>

#include "gpt/training/job.hpp"
#include "gpt/training/network.hpp"

namespace gpt {

/// Collective. The training loop, from wherever the engine stands to the job's last step. Returns
/// false if a signal stopped it before that.
bool train(const zerort::World& world, const Job& job, Network& network);

}  // namespace gpt
