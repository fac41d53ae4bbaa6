// The public calls.
#include <algorithm>
#include <future>
#include <tuple>
#include <utility>

#include "base/fail.hpp"
#include "checkpoint/directory.hpp"
#include "checkpoint/export.hpp"
#include "checkpoint/load.hpp"
#include "checkpoint/snapshot.hpp"
#include "runtime/checkpoint_state.hpp"
#include "runtime/runtime.hpp"

namespace zerort {

namespace {

/// Keeps an engine still for one call.
struct Paused {
  Paused(Runtime& engine, std::string_view action)
      : call(engine), local(settled_parts(engine), action) {}

  static CheckpointState::Parts settled_parts(Runtime& engine) {
    engine.settle();
    return {engine.job,       engine.streams,      engine.log,     engine.connections.everyone(),
            engine.step,      engine.disk_failure, engine.state,   engine.clock,
            engine.optimizer, engine.loss_scaler,  engine.gatherer};
  }

  Call call;
  CheckpointState local;
};

/// State that does not fit in memory must not be copied there.
checkpoint::Snapshot make_snapshot(Runtime& engine, std::int64_t bytes) {
  const std::string label = "checkpoint copy";
  const ZeroSettings& zero = engine.job.settings.zero;
  if (!zero.uses_disk()) return {bytes, engine.allocator(MemoryKind::pinned, label)(bytes)};
  const std::string& path =
      zero.offload_optimizer == Medium::disk ? zero.optimizer_path : zero.param_path;
  return {.bytes = bytes, .file = engine.ledger.account_files(engine.disk())(path, label, bytes)};
}

void require_unmoved(bool has_state) {
  if (!has_state) fail("these Checkpoints have been moved from");
}

}  // namespace

struct Checkpoints::State {
  std::shared_ptr<Runtime> runtime;
  checkpoint::Destination destination;
  Contents contents = Contents::everything;
  std::shared_ptr<checkpoint::Claim> claim;

  // Background saves have a group of their own, since the engine's is busy training.
  std::shared_ptr<Transport> background_group;
  bool background_group_is_sound = false;
  checkpoint::Snapshot snapshot;
  std::future<std::vector<std::string>> running;

  State(std::shared_ptr<Runtime> engine, checkpoint::Destination to)
      : runtime(std::move(engine)), destination(std::move(to)) {}

  ~State() {
    try {
      wait();
    } catch (const std::exception& error) {
      runtime->log.warn(fmt::format("a background save failed: {}", error.what()));
    }
  }

  void report(const std::vector<std::string>& warnings) const {
    for (const std::string& warning : warnings) runtime->log.announce(LogLevel::warning, warning);
  }

  void wait() {
    if (!running.valid()) return;
    runtime->origin.check("a wait for a save");
    background_group_is_sound = false;  // Until get() has not thrown.
    report(running.get());
    background_group_is_sound = true;
  }

  /// A failed save makes the next one matter more, so it must not stand in its way.
  void make_way() {
    try {
      wait();
    } catch (const std::exception& error) {
      report({fmt::format("an earlier background save failed: {}", error.what())});
    }
  }

  /// Collective. Each save claims anew, since the directory may have been moved or deleted.
  void claim_directory(const CheckpointState& local) {
    local.consensus().together("the claim to a directory of checkpoints", [&] {
      if (local.rank() > 0) return;
      checkpoint::prepare_directory(destination.directory);
      runtime->claim = claim =
          std::make_shared<checkpoint::Claim>(destination.directory, runtime.get());
    });
  }

  /// Collective. A save that timed out has left its group unusable, perhaps on some ranks only.
  void connect_background_group(const CheckpointState& local) {
    const std::vector<std::string> states = local.consensus().gather_text(
        "the start of a background save", background_group_is_sound ? "sound" : "unsound");
    if (std::ranges::count(states, "unsound") == 0) return;
    background_group = local.transport().split(0, 0);
    background_group_is_sound = true;
  }
};

// A default argument in its place would drop a symbol that released programs link to.
Checkpoints::Checkpoints(Engine& engine, const std::filesystem::path& directory, int keep_last)
    : Checkpoints(engine, directory, keep_last, Contents::everything) {}

Checkpoints::Checkpoints(Engine& engine, const std::filesystem::path& directory, int keep_last,
                         Contents contents) {
  const std::shared_ptr<Runtime> runtime = Runtime::of(engine).shared_from_this();
  Paused paused(*runtime, "open a directory of checkpoints");
  paused.local.consensus().require_same(
      "checkpoint directories",
      {fmt::format("{}, keeping {}{}", directory.string(), keep_last,
                   contents == Contents::trained ? ", of what is trained" : "")});
  paused.local.consensus().together("the opening of a directory of checkpoints", [&] {
    if (keep_last < 0) fail("keep_last is {}; it must be 0, to keep all, or more", keep_last);
    if (directory.empty()) fail("the directory for checkpoints needs a name");
    check_names(paused.local);
    if (paused.local.rank() == 0) checkpoint::prepare_directory(directory);
  });
  state_ = std::make_unique<State>(runtime, checkpoint::Destination{directory, keep_last});
  state_->contents = contents;
}

Checkpoints::Checkpoints(Checkpoints&&) noexcept = default;

Checkpoints& Checkpoints::operator=(Checkpoints&& other) noexcept {
  Checkpoints taken(std::move(other));
  std::swap(state_, taken.state_);
  return *this;
}

// A forked child does not have the saving thread.
Checkpoints::~Checkpoints() {
  if (state_ && state_->runtime->origin.forked()) std::ignore = state_.release();
}

void Checkpoints::wait() {
  require_unmoved(state_ != nullptr);
  state_->wait();
}

std::optional<LoadedCheckpoint> Checkpoints::resume() {
  wait();
  Paused paused(*state_->runtime, "load a checkpoint");
  const auto newest = agree_on_checkpoint(paused.local, state_->destination.directory);
  if (!newest) return std::nullopt;
  return load_all(paused.local, *newest);
}

void Checkpoints::save(const ProgramState& state) {
  require_unmoved(state_ != nullptr);
  state_->make_way();
  Paused paused(*state_->runtime, "save a checkpoint");
  state_->claim_directory(paused.local);
  state_->report(write_checkpoint(paused.local.transport(), state_->destination,
                                  contribution_of(paused.local, state, state_->contents)));
}

void Checkpoints::save_in_background(const ProgramState& state) {
  require_unmoved(state_ != nullptr);
  State& self = *state_;
  self.make_way();
  Paused paused(*self.runtime, "save a checkpoint in the background");
  self.claim_directory(paused.local);
  self.connect_background_group(paused.local);
  checkpoint::Contribution contribution = contribution_of(paused.local, state, state_->contents);
  paused.local.consensus().together("the copy of a checkpoint", [&] {
    detach(contribution, self.snapshot, std::bind_front(make_snapshot, std::ref(*self.runtime)));
  });
  self.running = std::async(std::launch::async, [&self, mine = std::move(contribution)]() mutable {
    return write_checkpoint(*self.background_group, self.destination, std::move(mine));
  });
}

LoadedCheckpoint load_checkpoint(Engine& engine, const std::filesystem::path& path) {
  Paused paused(Runtime::of(engine), "load a checkpoint");
  const auto newest = agree_on_checkpoint(paused.local, path);
  if (!newest) fail("there is no complete checkpoint in {}", path.string());
  return load_all(paused.local, *newest);
}

void load_weights(Engine& engine, const std::filesystem::path& path, Missing missing) {
  Paused paused(Runtime::of(engine), "load weights");
  load_weights_only(paused.local, path, missing);
}

void export_weights(Engine& engine, const std::filesystem::path& file, DType type) {
  export_weights(engine, file, type, {});
}

void export_weights(Engine& engine, const std::filesystem::path& file, DType type,
                    const ExportOptions& options) {
  export_state(Paused(Runtime::of(engine), "export the weights").local, file, type, options);
}

}  // namespace zerort
