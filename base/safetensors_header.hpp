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

/// The most bytes of JSON that we read from one file. The format's reference reader has this limit.
constexpr std::int64_t kMostJsonBytes = 100'000'000;

struct StoredTensor {
  TensorInfo info;
  std::int64_t offset = 0;  ///< Of its first byte in the file.
  /// The file's name for a type that DType lacks, such as "BOOL". `info.type` then means nothing.
  std::string foreign_type;
};

/// Sorted by name. Throws InputError unless the tensors fill the file exactly.
std::vector<StoredTensor> read_safetensors_header(const File& file);

/// All that comes before the data of `tensors`, which follow in this order.
std::string safetensors_header(std::span<const TensorInfo> tensors);

/// Such as "BF16".
std::string_view safetensors_name(DType type);
std::optional<DType> safetensors_type(std::string_view name);

inline std::int64_t bytes_of(DType type, std::int64_t elements) {
  return static_cast<std::int64_t>(size_of(type)) * elements;
}

/// Whether values of one type can be read or written as the other.
constexpr bool converts(DType from, DType to) {
  return from == to || (from <= DType::f16 && to <= DType::f16);
}

/// Elements `first` to `first + count` of a view, flattened.
template <class Void>
BasicView<Void> part_of(const BasicView<Void>& view, std::int64_t first, std::int64_t count) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  Byte* address = static_cast<Byte*>(view.address()) + bytes_of(view.type(), first);
  return {address, view.type(), {count}, view.device()};
}

inline std::span<std::byte> bytes_in(const View& view) {
  return {static_cast<std::byte*>(view.address()), view.bytes()};
}

inline std::span<const std::byte> bytes_in(const ConstView& view) {
  return {static_cast<const std::byte*>(view.address()), view.bytes()};
}

}  // namespace zerort
