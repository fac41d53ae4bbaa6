#pragma once

#include <zerort/zerort.hpp>

#include "gpt/training/job.hpp"
#include "gpt/training/network.hpp"

namespace gpt {

/// Collective. The training loop, from wherever the engine stands to the job's last step.
void train(const zerort::World& world, const Job& job, Network& network);

}  // namespace gpt
