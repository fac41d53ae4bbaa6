#pragma once

#include <span>

#include "runtime/step/step.hpp"

namespace zerort {

/// Engine::read() and write(): whole tensors, between the host and their owners' pieces. Each is
/// collective, except for a rank-local parameter, and needs the engine's streams to be empty.
class WholeTensors {
 public:
  struct Parts {
    const Job& job;
    const Streams& streams;
    Connections& connections;
    StepFailure& failure;
    DiskFailure& disk_failure;
    ModelState& state;
    const GradientSums& sums;
    WeightGatherer& gatherer;
    Step& step;
  };

  explicit WholeTensors(const Parts& parts) : parts_(parts) {}

  void read(Parameter parameter, Field field, std::span<float> values);
  void write(Parameter parameter, Field field, std::span<const float> values);

 private:
  void collect(std::size_t index, Field field, std::span<float> values);
  void check_disks(std::size_t index) const;
  void check_access(const ParameterSpec& spec, Field field, std::size_t size, bool writing) const;
  /// Checks the call on every rank that takes part, and returns the parameter's index.
  std::size_t agree_on_access(Parameter parameter, Field field, std::size_t size, bool writing);
  void require_same_values(const ParameterSpec& spec, Field field, std::span<const float> values);

  const Parts parts_;
};

}  // namespace zerort
