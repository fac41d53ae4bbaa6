// GPT-2's tensors, with values and gradients that repeat a small random table.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>
#include <zerort/zerort.hpp>

namespace bench {

struct TensorShape {
  std::string unit;
  std::string name;
  zerort::Shape shape;
};

/// At 12 layers of width 768: GPT-2 124M's 148 tensors, in 14 units.
std::vector<TensorShape> gpt2_shapes(int layers, std::int64_t width);

/// Small enough to stay in cache, so that copying a gradient in costs only its writes.
class Table {
 public:
  static constexpr std::int64_t kPeriod = 8192;
  /// Stands for a micro-batch where the initial values are meant.
  static constexpr std::int64_t kInitial = -1;

  explicit Table(zerort::DType type);

  /// Element i of a tensor's gradient is element i % kPeriod of this.
  std::span<const float> period(std::size_t tensor, std::int64_t micro_batch) const;
  void fill(const zerort::View& view, std::size_t tensor, std::int64_t micro_batch) const;

 private:
  static std::int64_t start(std::size_t tensor, std::int64_t micro_batch);

  std::vector<float> values_;  // Two periods, so that any rotation is contiguous.
  std::vector<std::byte> typed_;
};

}  // namespace bench
