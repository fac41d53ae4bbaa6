// Files in the safetensors format, read and written a range at a time. Every call here is local.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "zerort/view.hpp"

namespace zerort {

struct TensorInfo {
  std::string name;
  DType type = DType::f32;
  Shape shape;
};

/// Throws InputError, naming the file and the cause, for anything that is wrong with a file. Copies
/// share the open files, and any number of threads may read at once.
class ZERORT_API SafetensorsReader {
 public:
  /// `path` is a safetensors file, or the JSON index of several ("model.safetensors.index.json").
  /// A header may have 100,000,000 bytes, or ten times that if zerort wrote it. Each size in it is
  /// checked against the file.
  explicit SafetensorsReader(const std::filesystem::path& path);

  /// Sorted.
  std::span<const std::string> names() const;
  /// Null if there is no such tensor. BOOL counts as u8. Throws for another type that DType lacks.
  const TensorInfo* find(std::string_view name) const;
  /// Fills a host view with the tensor's elements from `first` on, converting among f32, bf16 and
  /// f16.
  void read(std::string_view name, const View& values, std::int64_t first = 0) const;

 private:
  struct State;

  std::shared_ptr<const State> state_;
};

/// Streams tensors into a file, which appears whole when finish() returns, or not at all.
class ZERORT_API SafetensorsWriter {
 public:
  SafetensorsWriter(const std::filesystem::path& file, std::vector<TensorInfo> tensors);
  SafetensorsWriter(SafetensorsWriter&&) noexcept;
  SafetensorsWriter& operator=(SafetensorsWriter&&) noexcept;
  ~SafetensorsWriter();

  /// Appends a host view's elements, converting among f32, bf16 and f16. Tensors are filled in the
  /// order given, each by one call or by several.
  void write(const ConstView& values);
  /// Makes the file durable. Throws InputError if elements are missing.
  void finish();

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace zerort
