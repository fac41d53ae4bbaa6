#include "runtime/planning/estimate.hpp"

#include <algorithm>
#include <utility>

#include "base/config/resolution.hpp"
#include "base/fail.hpp"
#include "runtime/planning/phantoms.hpp"
#include "runtime/runtime.hpp"
#include "runtime/weights/initialization.hpp"

namespace zerort {
namespace {

/// Beyond this, the plan itself would take gigabytes on every rank.
constexpr std::int64_t kMostPieces = 40'000'000;

void refuse_too_many_pieces(const Settings& settings, const ModelSpec& model,
                            const Groups& groups) {
  const std::int64_t bucket = Plan({}, settings.zero, settings.device, groups).bucket_elements();
  const std::int64_t pieces = shared_elements(model, [](const ParameterSpec&) { return true; }) /
                              (bucket / groups.data.size);
  if (pieces <= kMostPieces) return;
  fail(
      "buckets of {} elements on {} ranks cut this model into {} pieces, which is too many to "
      "plan; raise zero_optimization.reduce_bucket_size, or use tensor parallelism",
      bucket, groups.data.size, pieces);
}

/// Forward through the units and back. A tied weight's loan is open from its last unit to its
/// first.
void run_micro_batch(const ModelSpec& model, Scopes& scopes, BackwardPass& pass) {
  for (std::size_t unit = 0; unit < model.units.size(); ++unit) {
    scopes.open({unit, false}, {});
    scopes.leave({unit, false}, {});
  }
  for (std::size_t unit = model.units.size(); unit-- > 0;) {
    scopes.open({unit, true}, {});
    const std::vector<std::size_t>& members = model.units[unit].parameters;
    for (auto index = members.rbegin(); index != members.rend(); ++index) {
      const ParameterSpec& spec = model.parameters[*index];
      if (spec.trainable() && spec.units.back() == unit) pass.lend(*index, Fill::uninitialized, {});
      if (spec.trainable() && spec.units.front() == unit) pass.give_loan(*index, {});
      pass.advance();
    }
    scopes.leave({unit, true}, {});
    pass.advance();
  }
  pass.finish();
}

/// What communicates at a boundary, up to the gather of the new weights.
void run_update(Runtime& engine) {
  engine.sums.finish_step();
  Orthogonalizer* const orthogonalizer = engine.optimizer.orthogonalizer();
  if (orthogonalizer == nullptr) return;
  std::vector<Orthogonalizer::Matrix> matrices;
  for (std::size_t index = 0; index < engine.job.model.parameters.size(); ++index) {
    if (muon_takes(engine.job.model.parameters[index])) matrices.push_back({index, 1});
  }
  orthogonalizer->orthogonalize(std::move(matrices), {});
}

/// `tally` is what the engine's phantoms add to.
Tally run_step(Runtime& engine, Tally& tally) {
  const Job& job = engine.job;
  const auto count_micro_batch = [&] {
    tally = {};
    run_micro_batch(job.model, engine.scopes, engine.pass);
    engine.gatherer.end_pass();
    return std::exchange(tally, {});
  };
  Tally step = count_micro_batch();
  Tally later = step;
  // The groups' copies have now been filled, and an update outdates only those that it trains.
  if (job.groups.copies_weights()) {
    later = count_micro_batch();
    engine.gatherer.refresh(job.model.trainable_parameters(), {});
    step = count_micro_batch();
  }
  step.add(later, divide_up(job.batch.micro_batches, job.groups.data.size) - 1);
  run_update(engine);
  tally.gathered_bytes.clear();  // They were no weights.
  engine.gatherer.refresh(job.model.trainable_parameters(), {});
  step.add(tally);
  return step;
}

std::vector<MemoryEstimate> rows_of(const MemoryReport& report) {
  const auto bytes = [&](const std::string& label) {
    const auto use = std::ranges::find(report.allocated, label, &MemoryUse::label);
    return use == report.allocated.end() ? 0 : use->peak_bytes;
  };
  const auto row = [&](const std::string& label) -> MemoryEstimate {
    const std::int64_t offloaded = bytes("offloaded " + label);
    return {label, offloaded + bytes(label), offloaded > 0};
  };
  return {{"weights", bytes("weights")},
          {"weight shards", bytes("offloaded weights"), true},
          row("masters"),
          row("moments"),
          row("gradient sums"),
          row("gradient buffers"),
          row("gather buffers"),
          row("reduction buffers"),
          row("inboxes"),
          row("optimizer buffers"),
          {"offload buffers", bytes("offload buffers"), true}};
}

}  // namespace

Cluster cluster_of(const Transport& everyone) {
  Cluster cluster{everyone.size(), 0};
  for (int rank = 0; rank < everyone.size(); ++rank) {
    if (everyone.host_of(rank) == everyone.host_of(everyone.rank())) ++cluster.ranks_per_host;
  }
  return cluster;
}

Estimate estimate(Settings settings, const ModelSpec& model, Cluster cluster) {
  resolve_batch(settings, cluster.ranks);
  const Groups groups(settings.zero.stage, 0, cluster.ranks, settings.tensor_parallel_size);
  refuse_too_many_pieces(settings, model, groups);
  settings.profile_path.clear();
  const bool on_cpu = settings.device == DeviceKind::cpu;
  Tally tally;
  auto [backend, everyone] = Phantoms(settings.device, cluster, tally);
  Runtime engine({std::move(settings), model, *everyone}, everyone, std::move(backend),
                 {.log = [](LogLevel, std::string_view) {}}, 0);
  const auto held = [&] { return engine.ledger.report().total.current_bytes; };
  const auto held_on_host = [&] { return held() - (on_cpu ? 0 : engine.ledger.device_bytes()); };

  Estimate result{.start_up_buffer = initial_values_bytes(engine.job)};
  const std::int64_t neighbours = std::min(cluster.ranks, cluster.ranks_per_host);
  engine.state.allocate_weights(engine.allocator);
  const std::int64_t starting = held() + result.start_up_buffer;
  result.host_bytes = neighbours * held_on_host() + result.start_up_buffer;

  engine.allocate_for_training();
  result.communication = {engine.job, cluster.ranks_per_host, run_step(engine, tally)};

  result.report = {engine.ledger.report().allocated, {"total", 0, std::max(starting, held())}};
  result.report.allocated.push_back({"initial values", 0, result.start_up_buffer});
  for (MemoryUse& use : result.report.allocated) use.current_bytes = 0;
  result.memory = rows_of(result.report);
  result.peak_bytes = on_cpu ? result.report.total.peak_bytes : engine.ledger.device_bytes();
  result.host_bytes = std::max(result.host_bytes, neighbours * held_on_host());
  return result;
}

MemoryReport plan_memory(const Config& config, const Model& model, int ranks, int ranks_per_host) {
  if (ranks < 1 || ranks_per_host < 1) {
    fail("plan_memory() was given {} ranks, {} a host; each must be 1 or more", ranks,
         ranks_per_host);
  }
  const Settings settings = resolve(config).settings;
  return estimate(settings, ModelSpec::snapshot(model, settings.dtype), {ranks, ranks_per_host})
      .report;
}

}  // namespace zerort
