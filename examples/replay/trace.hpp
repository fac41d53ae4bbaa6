#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>
#include <zerort/safetensors.hpp>

/// Recorded training, as a safetensors file: `init/NAME` for each parameter, and `grad/K/NAME` for
/// its gradient in micro-batch K, if it had one.
class Trace {
 public:
  /// Throws InputError unless every tensor in the file is one of those.
  explicit Trace(const std::string& file);

  /// In the order of their names.
  std::span<const zerort::TensorInfo> parameters() const { return parameters_; }
  /// Up to the last that has a gradient.
  std::int64_t micro_batches() const { return micro_batches_; }

  void read_initial(const std::string& name, std::span<float> values) const;
  bool has_gradient(std::int64_t micro_batch, const std::string& name) const;
  /// What a backward pass would have written, had its loss been multiplied by `loss_scale`.
  void read_gradient(std::int64_t micro_batch, const std::string& name, double loss_scale,
                     const zerort::View& values) const;

 private:
  zerort::SafetensorsReader reader_;
  std::vector<zerort::TensorInfo> parameters_;
  std::int64_t micro_batches_ = 0;
};
