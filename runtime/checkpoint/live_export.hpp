#pragma once

#include <filesystem>

#include "runtime/checkpoint/holdings.hpp"

namespace zerort::checkpoint {

/// Collective. Rank 0 writes the file that exporting a checkpoint of this state would give.
void export_holdings(const Holdings& holdings, const std::filesystem::path& file, DType type);

}  // namespace zerort::checkpoint
