#pragma once

#include <cstdint>
#include <vector>

#include "common/lm/model_config.hpp"

namespace llama {

/// Architecture::rope_frequencies, from rope_theta and rope_scaling as transformers 4 writes them,
/// or from rope_parameters as transformers 5 does. Throws InputError for an option that it lacks.
std::vector<float> read_rope_frequencies(const lm::ModelConfig& config, std::int64_t head_width);

}  // namespace llama
