// GPT-2's tensors, with values and gradients that repeat a small random table.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>
#include <zerort/zerort.hpp>

#include "gpt2_shapes.hpp"

namespace bench {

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

/// The tensors as a model, with initial values from a table that outlives it.
struct Network {
  Network(int layers, std::int64_t width, const Table& table);

  struct Layer {
    zerort::Unit unit;
    std::size_t first_tensor;
  };

  std::vector<TensorShape> tensors;
  zerort::Model model;
  std::vector<Layer> units;
  std::vector<zerort::Parameter> parameters;
  double elements = 0;
};

/// Every micro-batch of a step: its scopes and its gradients, and none of the model's arithmetic.
zerort::StepResult run_step(zerort::Engine& engine, const Network& network, const Table& table,
                            bool counts_tokens);

}  // namespace bench
