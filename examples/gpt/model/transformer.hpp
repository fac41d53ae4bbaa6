#pragma once

#include <memory>
#include <zerort/zerort.hpp>

#include "gpt/training/architecture.hpp"
#include "gpt/training/network.hpp"

namespace gpt {

/// Collective. GPT-2 in Eigen, with an engine of its own.
std::unique_ptr<Network> make_transformer(const zerort::World& world, const zerort::Config& config,
                                          const Architecture& architecture,
                                          const Initializer& initializer);

}  // namespace gpt
