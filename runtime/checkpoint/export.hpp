// Whole weights under their plain names, as other programs expect them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <vector>

#include "runtime/checkpoint/reader.hpp"

namespace zerort::checkpoint {

/// One tensor of an exported file.
struct Exported {
  TensorInfo info;
  Selection source;
};

/// The name of one rank's rank-local parameter, where other ranks have one of the same name.
std::string copy_name(std::string_view name, int rank);

/// Every parameter under each of its names, as `type`, and the first rank's buffers as they are.
std::vector<Exported> plan_export(const Manifest& manifest, DType type);
std::vector<TensorInfo> infos_of(const std::vector<Exported>& plan);

/// Calls `visit(tensor, first, window)` over all elements of the plan, in order. `window` is a
/// small host buffer of the source's type, for `visit` to fill and write.
void for_each_window(const std::vector<Exported>& plan,
                     const std::function<void(const Exported&, std::int64_t, const View&)>& visit);

void export_checkpoint(Reader& reader, const std::filesystem::path& file, DType type);

}  // namespace zerort::checkpoint
