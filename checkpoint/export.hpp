// Whole weights under their plain names, as other programs expect them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "checkpoint/local_state.hpp"
#include "checkpoint/reader.hpp"
#include "zerort/checkpoint.hpp"

namespace zerort::checkpoint {

/// One tensor of an exported file.
struct Exported {
  TensorInfo info;
  Selection source;
};

/// The name of one rank's rank-local parameter, where other ranks have one of the same name.
std::string copy_name(std::string_view name, int rank);

/// Parameters as `type`, unless they are integers, and the first rank's buffers as they are.
std::vector<Exported> plan_export(const Manifest& manifest, DType type,
                                  const ExportOptions& options);
std::vector<TensorInfo> infos_of(const std::vector<Exported>& plan);

void export_checkpoint(Reader& reader, const std::filesystem::path& file, DType type,
                       const ExportOptions& options);

/// Collective. Rank 0 writes the file that exporting a checkpoint of this state would give.
void export_state(const LocalState& local, const std::filesystem::path& file, DType type,
                  const ExportOptions& options);

}  // namespace zerort::checkpoint
