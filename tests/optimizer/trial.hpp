// A few steps on made-up gradients, through the engine and through the reference.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tests/optimizer/reference.hpp"
#include "zerort/zerort.hpp"

namespace zerort::test {

struct TrialTensor {
  std::string name;
  /// Of the whole tensor.
  Shape shape;
  /// The initial values are random, of about this size.
  double magnitude = 1;
  GroupOptions group = {};
  /// Held by one rank alone.
  bool local = false;
  /// Sliced among the tensor ranks along this dimension.
  std::optional<int> split = {};
  /// It has no gradient in the second step.
  bool skips = false;
  /// What the reference takes it for, under Muon.
  bool left_to_adam = false;
};

/// Each tensor's whole master, by name.
using Masters = std::map<std::string, Doubles>;

struct Trial {
  static constexpr int kSteps = 4;
  static constexpr int kMicroBatches = 3;

  Recipe recipe;
  /// The config's `optimizer.params`, and then any other keys.
  std::string params;
  std::vector<TrialTensor> tensors;
  std::map<std::string, std::string> keys = {};
  /// The rate of Muon's AdamW.
  double adam_lr = 0;
  /// What the config's schedule multiplies the rates by, in each step.
  Doubles schedule = Doubles(kSteps, 1);
  /// Set from the loop, after the first step.
  std::optional<double> later_lr = {};
  /// If set, a run resumes from here, and saves here once it has done `stop_after` steps.
  std::filesystem::path checkpoints = {};
  int stop_after = kSteps;

  Masters run(int ranks, int stage, int tensor_ranks = 1) const;
  Masters expected() const;
  /// The largest, over the tensors, of the distance from expected() over the distance moved.
  double error_of(const Masters& masters, const Masters& expected) const;
};

}  // namespace zerort::test
