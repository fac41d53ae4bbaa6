#pragma once

#include <optional>
#include <zerort/zerort.hpp>

#include "common/lm/job.hpp"

namespace lm {

/// With --checkpoints, keeps a run alive across restarts: it resumes, saves now and then, and turns
/// SIGTERM and Ctrl-C into a last save. Without, it does nothing.
class Keeper {
 public:
  /// Collective. Loads the newest checkpoint, if there is one.
  Keeper(const zerort::World& world, const Job& job, zerort::Engine& engine);
  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;
  ~Keeper();

  /// Collective, after each step. Returns whether the run was told to stop, and is saved.
  bool save_if_due();

 private:
  const zerort::World& world_;
  const Options& options_;
  const zerort::Engine& engine_;
  zerort::ProgramState state_;
  std::optional<zerort::Checkpoints> checkpoints_;
};

}  // namespace lm
