#pragma once

#include "comm/transport.hpp"
#include "memory/plan.hpp"

namespace zerort {

/// What the ranks have agreed to train, and how this one takes part. Only which parameters are
/// frozen, and the caller's states, ever change: see state_changes.cpp.
struct Job {
  Job(Settings agreed_settings, ModelSpec agreed_model, const Transport& everyone)
      : settings(std::move(agreed_settings)),
        model(std::move(agreed_model)),
        batch(resolve_batch(settings, everyone.size())),
        groups(settings.zero.stage, everyone.rank(), everyone.size(),
               settings.tensor_parallel_size),
        plan(model, settings.zero, settings.device, groups) {
    for (int rank = 1; rank < groups.data.size && on_one_cpu_host; ++rank) {
      on_one_cpu_host =
          everyone.host_of(groups.data.job_rank(rank)) == everyone.host_of(groups.data.first);
    }
    overlap = settings.zero.overlap_comm.value_or(!on_one_cpu_host);
  }

  Settings settings;
  ModelSpec model;
  BatchSizes batch;
  Groups groups;
  Plan plan;
  /// Whether the whole data-parallel group trains on one host's CPU.
  bool on_one_cpu_host = settings.device == DeviceKind::cpu;
  /// Whether reduction and gathering run beside the caller's work.
  bool overlap = false;
};

}  // namespace zerort
