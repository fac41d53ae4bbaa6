// An engine for a test to drive. It reaches device memory only through the device's own copies, so
// the same tests serve every back end.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/settings.hpp"
#include "tests/support/check.hpp"
#include "tests/support/memory_report.hpp"
#include "zerort/zerort.hpp"

namespace zerort::test {

using Floats = std::vector<float>;
using Keys = std::vector<std::pair<std::string, std::string>>;

/// What engines run on, from ZERORT_TEST_DEVICE: cpu, simulated (a GPU), or simulated-offload,
/// whose ranks also do without each other's memory. cpu-disk and simulated-disk keep all that they
/// can in files. A config that asks for nvme itself is left as it is.
std::string_view test_device();

/// BF16, plain SGD at rate 1, no clipping, and at stage 3 nothing kept gathered; then `keys`.
Config config_for(int stage, int micro_batches, const Keys& keys = {});
inline const Keys::value_type kAdam{"optimizer", R"({"type": "Adam", "params": {"lr": 0.1}})"};
inline const Keys::value_type kFp32{"bf16.enabled", "false"};
inline const Keys::value_type kOverlap{"zero_optimization.overlap_comm", "true"};
inline Keys::value_type rate(double lr) { return {"optimizer.params.lr", std::to_string(lr)}; }
inline Keys::value_type bucket(std::int64_t elements) {
  return {"zero_optimization.reduce_bucket_size", std::to_string(elements)};
}

/// In the build's folder, since /tmp may be in memory.
inline const Keys::value_type kOptimizerOnDisk{"zero_optimization.offload_optimizer",
                                               R"({"device": "nvme", "nvme_path": ")" ZERORT_BIN_DIR
                                               R"("})"};
inline const Keys::value_type kWeightsOnDisk{"zero_optimization.offload_param",
                                             kOptimizerOnDisk.second};

/// With a silent log, unless the options have a sink. The sums go to `sums` even if they would fit.
Engine start_engine(const World& world, const Config& config, const Model& model,
                    EngineOptions options = {}, Medium sums = Medium::device);
/// Rounds `values` into a view of the engine's device.
void put(Engine& engine, const View& view, const Floats& values);
Floats get(Engine& engine, const ConstView& view);

struct Tensor {
  std::string name;
  Shape shape;
  /// Units are made as they are first named.
  std::string unit = "unit";
  ParameterOptions options = {};
};
std::function<void(std::span<float>)> filled_with(float value);

class Rig {
 public:
  Rig(const World& world, const Config& config, const std::vector<Tensor>& tensors,
      EngineOptions options = {}, Medium sums = Medium::device);

  /// Through a loan.
  void give(std::size_t tensor, const Floats& values);
  void give(std::size_t tensor, float value) { give(tensor, Floats(size(tensor), value)); }
  /// In a buffer of the caller's, which is filled with NaN the moment that it is released.
  void hand_in(std::size_t tensor, const Floats& values);
  Floats read(std::size_t tensor, Field field = Field::master);
  /// As a forward scope shows them.
  Floats weights(std::size_t tensor);
  std::size_t size(std::size_t tensor) const { return tensors_[tensor].shape.elements(); }
  const Unit& unit_of(std::size_t tensor) const { return units[unit_index_[tensor]]; }

  std::vector<Unit> units;
  std::vector<Parameter> parameters;

 private:
  Model declare();

  std::vector<Tensor> tensors_;
  std::vector<std::size_t> unit_index_;
  DType type_;

 public:
  Engine engine;
};

/// Runs `body` as that many ranks, and returns what each returned.
template <class Body>
auto on_ranks(int ranks, const Body& body) {
  std::vector<std::invoke_result_t<Body, World&>> results(ranks);
  World::run_threads(ranks, [&](World& world) { results[world.rank()] = body(world); });
  return results;
}

/// Of every tensor, end to end.
Floats all_masters(Rig& rig);
bool same_bits(const Floats& a, const Floats& b);
/// The largest difference between an element and `expected`. NaN if there are none.
double farthest_from(const Floats& values, double expected);

}  // namespace zerort::test
