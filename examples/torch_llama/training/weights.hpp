#pragma once

#include <cstdint>
#include <filesystem>
#include <zerort/safetensors.hpp>

#include "torch_llama/training/architecture.hpp"

namespace llama {

/// Throws InputError, naming the tensor, unless the folder holds this model's tensors and no
/// others.
zerort::SafetensorsReader open_weights(const std::filesystem::path& folder,
                                       const Architecture& architecture);

/// Tells models of one architecture apart, from the end of each tensor.
std::uint32_t fingerprint(const zerort::SafetensorsReader& weights,
                          const Architecture& architecture);

}  // namespace llama
