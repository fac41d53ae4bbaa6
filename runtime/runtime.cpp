#include "runtime/runtime.hpp"

#include <utility>

#include "base/fail.hpp"
#include "comm/world/world_state.hpp"
#include "runtime/allocator.hpp"
#include "runtime/planning/disk_space.hpp"
#include "runtime/planning/fitting.hpp"
#include "runtime/weights/initialization.hpp"

namespace zerort {
namespace {

Job agree_on_job(Transport& everyone, const Config& config, const Model& declared,
                 const EngineOptions& options) {
  const Consensus consensus(everyone);
  Settings settings;
  ModelSpec model;
  consensus.together("reading the config", [&] {
    if (options.threads < 0)
      fail("EngineOptions::threads is {}; it must be 0 or more", options.threads);
    settings = settings_of(
        options.device ? Config(config).set("zerort.device", name_of(*options.device)) : config);
    resolve_batch(settings, everyone.size());
    model = ModelSpec::snapshot(declared, settings.dtype);
  });
  consensus.require_same("configs", settings.description);
  if (settings.timeout_seconds) everyone.set_timeout(Seconds(*settings.timeout_seconds));
  if (options.threads > 0) everyone.set_threads(options.threads);
  consensus.require_same("models", model.description());
  return {std::move(settings), std::move(model), everyone};
}

World callers_world(Connections& connections, const RankGroup& group) {
  std::shared_ptr<Transport> own = connections.everyone().subgroup(group.job_ranks());
  return WorldState::wrap(std::move(own), connections.new_log(group));
}

}  // namespace

Engine Runtime::start(const World& world, const Config& config, const Model& model,
                      EngineOptions options, const MakeBackend& make, Medium nearest_sums) {
  const std::shared_ptr<Transport> everyone = WorldState::of(world).split(0, 0);
  const Consensus consensus(*everyone);
  Job job = agree_on_job(*everyone, config, model, options);
  job.sums = nearest_sums;
  Backend backend;
  consensus.together("opening the device", [&] {
    backend = make({job.settings.device, *everyone, everyone->threads(), job.overlap});
  });
  const Log log(options.log, world.rank());
  check_offload_paths(job.settings, *everyone, log);
  const Estimate planned =
      fit_to_memory(job, *everyone, log, options.allocate != nullptr, backend.device->free_bytes());
  check_disk_space(job.settings, planned, *everyone);
  const auto self =
      make_process_local<Runtime>(std::move(job), everyone, std::move(backend), std::move(options),
                                  planned.report.total.peak_bytes);

  // Not in the constructor: once work is queued, an error must go through the destructor.
  consensus.together("the allocation of weights",
                     [&] { self->state.allocate_weights(self->allocator); });
  initialize_masters(self->job, self->connections, self->allocator, self->state);
  self->gatherer.refresh_all();
  consensus.together("the allocation of optimizer state", [&] {
    self->allocate_for_training();
    self->state.zero_moments();
  });
  self->disk_failure.confirm("the initialisation");
  self->training_log.start(self->ledger.report(), self->sums.description());
  self->monitors.start(*everyone);
  return Engine(self);
}

Runtime& Runtime::of(const Engine& engine) {
  if (!engine.runtime_) fail("this Engine has been moved from");
  return *engine.runtime_;
}

Runtime::Runtime(Job agreed, const std::shared_ptr<Transport>& everyone, Backend opened,
                 EngineOptions chosen, std::int64_t planned_bytes)
    : job(std::move(agreed)),
      options(std::move(chosen)),
      log(options.log, everyone->rank()),
      backend(std::move(opened)),
      streams{device()},
      // Never the caller's memory, which other processes might be unable to map.
      connections(everyone, backend.connect,
                  ledger.account("inboxes", std::bind_front(&Device::allocate, &device())),
                  !device().is_host() && !job.settings.check_collectives),
      allocator(make_allocator(job, options, ledger, device(), connections)),
      data_world(callers_world(connections, job.groups.data)),
      tensor_world(callers_world(connections, job.groups.tensor)),
      profiler({job, streams, log, *everyone, ledger, timeline()}, planned_bytes),
      state(job.model, job.plan, device(), disk(), ledger.account_files(disk()),
            state_options(job.settings, job.on_one_cpu_host, job.sums), streams.reduce),
      clock(job.batch, job.groups.data),
      failure(*everyone),
      disk_failure(job.settings.zero, streams, disk(), *everyone),
      buffers({job, streams, ledger.live_gradients(), failure, options.observe}, allocator),
      sums({job, streams, *backend.kernels, clock, state, buffers}, connections),
      pass({job, streams, *everyone, log, clock, failure, buffers, sums}),
      gatherer({job, streams, log, state, connections, disk_failure, ledger.gathered_weights()},
               allocator),
      scopes(job, failure, pass, gatherer),
      optimizer({job.settings, job.model, job.plan, state, device(), *backend.kernels,
                 *backend.updates, connections}),
      loss_scaler(job.settings.fp16, job.settings.dtype == DType::f16),
      step({job, streams, connections, timeline(), clock, failure, disk_failure, scopes, pass, sums,
            optimizer, loss_scaler, gatherer}),
      whole_tensors(
          {job, streams, connections, failure, disk_failure, state, sums, gatherer, step}),
      training_log(job, log, loss_scaler),
      monitors(job.settings, log, loss_scaler) {}

Runtime::~Runtime() {
  connections.cancel();
  device().shut_down();
  disk().shut_down();
}

void Runtime::allocate_for_training() {
  state.allocate_moments(allocator);
  state.allocate_sums(allocator);
  sums.allocate(allocator);
  optimizer.allocate(allocator);
}

void Runtime::settle() {
  disk_failure.check();
  scopes.carry_on();
  pass.advance();
  streams.drain();
}

TimeReport Runtime::times() {
  TimeReport report = time_accounts.read();
  report.waiting = connections.time_waiting().count();
  return report;
}

Call::Call(Runtime& runtime, TimeAccounts::Account account)
    : runtime_(runtime), lock_(runtime.mutex) {
  if (runtime_.in_call) fail("a callback has called the engine; it may call only memory()");
  runtime_.in_call = true;
  runtime_.time_accounts.charge(account);
}

Call::~Call() {
  runtime_.time_accounts.charge(nullptr);
  runtime_.in_call = false;
}

}  // namespace zerort
