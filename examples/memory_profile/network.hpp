#pragma once

#include <cstdint>
#include <vector>
#include <zerort/zerort.hpp>

/// A stack of layers x += tanh(W x), one unit each, that learns to leave its input as it is.
class Network {
 public:
  Network(int layers, std::int64_t width);

  const zerort::Model& model() const { return model_; }
  /// The forward and backward passes of this rank's next micro-batch, which is one random vector.
  void run_micro_batch(zerort::Engine& engine) const;

 private:
  struct Layer {
    zerort::Unit unit;
    zerort::Parameter weight;
  };

  std::int64_t width_;
  zerort::Model model_;
  std::vector<Layer> layers_;
};
