#pragma once

#include <filesystem>

#include "torch_llama/training/architecture.hpp"

namespace llama {

/// From a folder's config.json. Throws InputError, naming the key, for any model whose arithmetic
/// in transformers is not llama.hpp's.
Architecture read_architecture(const std::filesystem::path& folder);

}  // namespace llama
