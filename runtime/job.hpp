#pragma once

#include "comm/transport.hpp"
#include "memory/plan.hpp"

namespace zerort {

/// What the ranks have agreed to train, and how this one takes part. Only which parameters are
/// frozen, the caller's states and the place of the sums ever change: see state_changes.cpp.
struct Job {
  /// Local. Throws InputError, alike on all ranks, if the settings cannot hold on them.
  Job(Settings agreed_settings, ModelSpec agreed_model, const Transport& everyone);

  Settings settings;
  ModelSpec model;
  BatchSizes batch;
  Groups groups;
  Plan plan;
  /// Whether the whole data-parallel group trains on one host's CPU.
  bool on_one_cpu_host;
  /// Whether reduction and gathering run beside the caller's work.
  bool overlap;
  /// Where the gradient sums are kept. fit_to_memory() may move them further out.
  Medium sums = Medium::device;
};

}  // namespace zerort
