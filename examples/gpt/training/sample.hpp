#pragma once

#include <zerort/zerort.hpp>

#include "gpt/training/job.hpp"
#include "gpt/training/network.hpp"

namespace gpt {

/// Collective. Rank 0 prints how the model continues the first few tokens of the data.
void print_sample(const zerort::World& world, const Job& job, Network& network);

}  // namespace gpt
