// A safetensors file is the length of a JSON header in 8 bytes, that header, and the tensors' bytes
// with no gaps between them.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.hpp"
#include "zerort/safetensors.hpp"

namespace zerort {

/// The most bytes of JSON in another program's file. The format's reference reader has this limit.
constexpr std::int64_t kMostJsonBytes = 100'000'000;
/// In a file of ours, where a few hundred thousand tensors pass that limit.
constexpr std::int64_t kMostOwnJsonBytes = 1'000'000'000;

struct StoredTensor {
  TensorInfo info;
  std::int64_t offset = 0;  ///< Of its first byte in the file.
  /// The file's name for a type that DType lacks, such as "I16". `info.type` then means nothing.
  std::string foreign_type;
};

/// Sorted by name. Throws InputError unless the tensors fill the file exactly.
std::vector<StoredTensor> read_safetensors_header(const File& file);

/// All that comes before the data of `tensors`, which follow in this order.
std::string safetensors_header(std::span<const TensorInfo> tensors);

/// Whether the file starts as those that we write do, and `last_name` is its last tensor or it is
/// cut short before that.
bool is_own_safetensors(const File& file, std::string_view last_name);

/// Such as "BF16".
std::string_view safetensors_name(DType type);
std::optional<DType> safetensors_type(std::string_view name);

}  // namespace zerort
