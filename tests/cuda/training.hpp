// A training loop that never waits for its device, as a GPU's does not.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "runtime/backend.hpp"
#include "zerort/report.hpp"

namespace zerort::test {

struct Training {
  int ranks = 2;
  int stage = 3;
  std::vector<std::pair<std::string, std::string>> keys;
  /// Resumes from here if there is a checkpoint, and saves here at the end.
  std::filesystem::path checkpoints;
  int steps = 3;
  /// Of each rank. Empty is one host.
  std::vector<int> hosts;
};

struct Trained {
  std::vector<float> masters;
  std::vector<double> norms;
  MemoryReport memory;
  /// In the last step. Read-backs are counted only on the simulated GPU.
  std::int64_t allocations = 0;
  std::int64_t read_backs = 0;
  /// In all steps, on the simulated GPU.
  std::int64_t overlaps = 0;

  bool same_bits(const Trained& other) const;
};

/// Rank 0's result. Each gradient is made from the weights that the forward and backward scopes
/// showed, by the device's own kernels, so any stale or early access changes the bits.
Trained train_on(DeviceKind device, const MakeBackend& make, const Training& training);

}  // namespace zerort::test
