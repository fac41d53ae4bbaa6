#pragma once

#include <memory>
#include <mutex>

#include "base/origin.hpp"
#include "runtime/reports/monitors/monitors.hpp"
#include "runtime/reports/profiler.hpp"
#include "runtime/reports/time_accounts.hpp"
#include "runtime/reports/training_log.hpp"
#include "runtime/weights/whole_tensors.hpp"

namespace zerort {

/// Wires an engine's parts together. No part knows this: each is given what it uses. The Engine,
/// its scopes and its loans share it.
struct Runtime : std::enable_shared_from_this<Runtime> {
  /// Collective. Checks that the ranks agree and that the job fits, and initialises the model.
  static Engine start(const World& world, const Config& config, const Model& model,
                      EngineOptions options, const MakeBackend& make = make_backend,
                      Medium nearest_sums = Medium::device);
  /// Throws InputError for an engine that has been moved from.
  static Runtime& of(const Engine& engine);

  /// Collective. Allocates no state yet.
  Runtime(Job agreed, const std::shared_ptr<Transport>& everyone, Backend opened,
          EngineOptions chosen, std::int64_t planned_bytes);
  ~Runtime();

  Device& device() const { return *backend.device; }
  Disk& disk() const { return *backend.disk; }
  Timeline& timeline() const { return *backend.timeline; }
  void allocate_for_training();
  /// Finishes what dropped scopes have left, and waits for the streams.
  void settle();
  TimeReport times();

  const Origin origin;
  Job job;
  const EngineOptions options;
  const Log log;
  const Backend backend;
  const Streams streams;
  Ledger ledger;
  Connections connections;
  const Allocator allocator;
  /// For the caller, apart from the engine's sequence of collectives.
  const World data_world;
  const World tensor_world;
  Profiler profiler;

  ModelState state;
  BatchClock clock;
  StepFailure failure;
  DiskFailure disk_failure;
  GradientBuffers buffers;
  GradientSums sums;
  BackwardPass pass;
  WeightGatherer gatherer;
  Scopes scopes;
  Optimizer optimizer;
  LossScaler loss_scaler;
  Step step;
  WholeTensors whole_tensors;
  TrainingLog training_log;
  Monitors monitors;
  TimeAccounts time_accounts;
  std::shared_ptr<const void> claim;  ///< Rank 0's, on the directory of the last save.

  /// Recursive, because a callback may drop a loan or a scope.
  std::recursive_mutex mutex;
  bool in_call = false;
};

/// One call of the caller's. It holds the engine's lock, and charges its time to `account`.
class Call {
 public:
  explicit Call(Runtime& runtime, TimeAccounts::Account account = nullptr);
  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

 private:
  Runtime& runtime_;
  std::lock_guard<std::recursive_mutex> lock_;
};

/// Runs a call that peers know nothing of. What it throws, they learn at the next boundary.
template <class Work>
auto local_call(Runtime& runtime, TimeAccounts::Account account, const Work& work) {
  const Call call(runtime, account);
  try {
    return work(runtime);
  } catch (...) {
    runtime.failure.record(std::current_exception());
    throw;
  }
}

}  // namespace zerort
