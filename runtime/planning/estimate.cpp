#include "runtime/planning/estimate.hpp"

#include <algorithm>
#include <utility>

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

/// What communicates or uses the disk at a boundary, up to the gather of the new weights.
void run_update(Runtime& engine) {
  engine.sums.finish_step();
  if (engine.job.settings.zero.uses_disk())
    engine.optimizer.rehearse(engine.job.model.trainable_parameters());
  Orthogonalizer* const orthogonalizer = engine.optimizer.orthogonalizer();
  if (orthogonalizer == nullptr) return;
  std::vector<Orthogonalizer::Matrix> matrices;
  for (std::size_t index = 0; index < engine.job.model.parameters.size(); ++index) {
    if (muon_takes(engine.job.model.parameters[index])) matrices.push_back({index, 1});
  }
  orthogonalizer->orthogonalize(std::move(matrices), {});
}

/// What some part of a step sends, reads and writes.
struct Costs {
  Tally tally;
  Disk::Traffic disk;

  void add(const Costs& other, std::int64_t times = 1) {
    tally.add(other.tally, times);
    disk = {disk.read + times * other.disk.read, disk.written + times * other.disk.written};
  }
};

/// `tally` is what the engine's phantoms add to.
Costs run_step(Runtime& engine, Tally& tally) {
  const Job& job = engine.job;
  const auto costs_of = [&](const auto& work) {
    tally = {};
    const Disk::Traffic before = engine.disk().traffic();
    work();
    const Disk::Traffic after = engine.disk().traffic();
    return Costs{tally, {after.read - before.read, after.written - before.written}};
  };
  const auto micro_batch = [&] {
    run_micro_batch(job.model, engine.scopes, engine.pass);
    engine.gatherer.end_pass();
    engine.clock.end_round(0);
  };
  const auto refresh = [&] { engine.gatherer.refresh(job.model.trainable_parameters(), {}); };
  // The groups' copies are now filled, and an update outdates only those that it trains.
  if (job.groups.copies_weights()) {
    micro_batch();
    refresh();
    engine.clock.end_step(false);
    engine.pass.start_step();
  }
  Costs step = costs_of(micro_batch);
  const std::int64_t later = divide_up(job.batch.micro_batches, job.groups.data.size) - 1;
  // They differ from the first where they find copies of the weights, or read the sums back.
  const bool differ = job.groups.copies_weights() || job.sums == Medium::disk;
  while (job.sums == Medium::disk && later > 0 && !engine.clock.last_round())
    engine.clock.end_round(0);
  if (later > 0) step.add(differ ? costs_of(micro_batch) : Costs(step), later);
  step.add(costs_of([&] {
    run_update(engine);
    tally.gathered_bytes.clear();  // They were no weights.
    refresh();
  }));
  return step;
}

std::int64_t peak_of(const MemoryReport& report, const std::string& label) {
  const auto use = std::ranges::find(report.allocated, label, &MemoryUse::label);
  return use == report.allocated.end() ? 0 : use->peak_bytes;
}

std::vector<MemoryEstimate> rows_of(const MemoryReport& report) {
  const auto bytes = [&](const std::string& label) { return peak_of(report, label); };
  const auto row = [&](const std::string& label) -> MemoryEstimate {
    const std::int64_t offloaded = bytes("offloaded " + label);
    return {label, offloaded + bytes(label), offloaded > 0};
  };
  return {{"weights", bytes("weights")},
          {"weight shards", bytes("offloaded weights"), true},
          row("masters"),
          row("moments"),
          {"gradient sums", bytes("gradient sums")},
          {"offloaded gradient sums", bytes("offloaded gradient sums"), true},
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

Estimate estimate(Settings settings, const ModelSpec& model, Cluster cluster, Medium sums) {
  resolve_batch(settings, cluster.ranks);
  const Groups groups(settings.zero.stage, 0, cluster.ranks, settings.tensor_parallel_size);
  refuse_too_many_pieces(settings, model, groups);
  settings.profile_path.clear();
  const bool on_cpu = settings.device == DeviceKind::cpu;
  Tally tally;
  auto [backend, everyone] = Phantoms(settings.device, cluster, tally);
  Job job(std::move(settings), model, *everyone);
  job.sums = sums;
  Runtime engine(std::move(job), everyone, std::move(backend),
                 {.log = [](LogLevel, std::string_view) {}}, 0);
  const auto held = [&] { return engine.ledger.report().total.current_bytes; };
  const auto held_on_host = [&] { return held() - (on_cpu ? 0 : engine.ledger.device_bytes()); };

  Estimate result{.sums = sums, .start_up_buffer = initial_values_bytes(engine.job)};
  const std::int64_t neighbours = std::min(cluster.ranks, cluster.ranks_per_host);
  engine.state.allocate_weights(engine.allocator);
  const std::int64_t starting = held() + result.start_up_buffer;
  result.host_bytes = neighbours * held_on_host() + result.start_up_buffer;

  engine.allocate_for_training();
  const Costs step = run_step(engine, tally);
  result.communication = {engine.job, cluster.ranks_per_host, step.tally};
  result.disk_traffic = step.disk;

  result.report = {engine.ledger.report().allocated, {"total", 0, std::max(starting, held())}};
  result.report.allocated.push_back({"initial values", 0, result.start_up_buffer});
  for (MemoryUse& use : result.report.allocated) use.current_bytes = 0;
  result.memory = rows_of(result.report);
  for (const std::string label : {"weights", "masters", "moments", "gradient sums"})
    result.disk.push_back({label, peak_of(result.report, label + std::string(kOnDisk))});
  result.peak_bytes = on_cpu ? result.report.total.peak_bytes : engine.ledger.device_bytes();
  result.host_bytes = std::max(result.host_bytes, neighbours * held_on_host());
  return result;
}

}  // namespace zerort
