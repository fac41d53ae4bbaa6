#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "zerort/config.hpp"
#include "zerort/model.hpp"
#include "zerort/report.hpp"
#include "zerort/view.hpp"
#include "zerort/world.hpp"

namespace zerort {

struct Runtime;

enum class LogLevel : std::uint8_t { info, warning };
enum class GradientEvent : std::uint8_t { ready, released };

/// Callbacks run inside the engine's calls. They may call memory(), and nothing else of it.
struct EngineOptions {
  /// In place of the config's `zerort.device`.
  std::optional<DeviceKind> device;
  /// Threads for the CPU kernels. 0 is World::threads().
  int threads = 0;
  /// In place of standard error.
  std::function<void(LogLevel, std::string_view)> log;
  /// Supplies the device memory that no peer maps, 256-byte aligned. The deleter takes it back.
  std::function<std::shared_ptr<void>(std::size_t bytes)> allocate;
  std::function<void(Parameter, GradientEvent)> observe;
};

/// A buffer on loan for one parameter's gradient: contiguous, 256-byte aligned and of the
/// parameter's type. Dropping it returns it unused; an exception that drops it fails the step.
class ZERORT_API Gradient {
 public:
  Gradient() = default;
  Gradient(Gradient&& other) noexcept;
  Gradient& operator=(Gradient&& other) noexcept;
  ~Gradient();

  /// Local.
  View view() const;

 private:
  friend class Engine;

  std::shared_ptr<Runtime> runtime_;
  std::size_t parameter_ = 0;
  void* data_ = nullptr;
};

/// Keeps a unit's weights at hand until it is closed or dropped. Scopes move and nest.
class ZERORT_API Scope {
 public:
  Scope() = default;
  Scope(Scope&& other) noexcept;
  Scope& operator=(Scope&& other) noexcept;
  /// Closes the scope. What close() would communicate is left to the engine's next call. An
  /// exception that drops a backward scope fails the step.
  ~Scope();

  /// Local. The weights of one of the unit's parameters.
  ConstView operator[](Parameter parameter) const;
  /// Collective at stage 3. Closing a backward scope declares that the gradients not yet given are
  /// missing, except one that is still on loan, or tied to a unit whose backward scope is to come.
  void close();

 private:
  friend class Engine;

  std::shared_ptr<Runtime> runtime_;
  std::optional<std::size_t> unit_;  // None stands for the whole model.
  bool backward_ = false;
  int exceptions_ = 0;  // In flight when it opened.
  Stream stream_;
};

enum class Fill : std::uint8_t { zeros, uninitialized };

/// A tensor that the engine keeps for each parameter.
enum class Field : std::uint8_t {
  master,         ///< The weights, at the precision that the optimizer keeps.
  gradient,       ///< Averaged, not clipped. Read it after a micro-batch, write it before apply().
  first_moment,   ///< The optimizer's first state: Adam's m, or the momentum.
  second_moment,  ///< Its second: Adam's v.
};

struct StepOptions {
  /// Update now, with the micro-batches so far. The same on every rank.
  bool force_boundary = false;
  /// The tokens in this rank's micro-batch, when `zerort.reduction.average` is "tokens".
  std::optional<std::int64_t> tokens;
  /// Ordered after every use of the weights and every gradient of this micro-batch.
  Stream stream;
};

struct StepResult {
  /// Whether accumulation ended here. The other members mean something only if it did.
  bool boundary = false;
  /// The gradient was not finite, had no tokens or was discarded, so nothing changed.
  bool skipped = false;
  std::int64_t step = 0;  ///< From 1, skipped steps included.
  double lr = 0;
  double grad_norm = 0;  ///< Before clipping.
  double clip_factor = 1;
};

struct Progress {
  std::int64_t steps = 0;  ///< Boundaries so far, skipped steps included.
  std::int64_t skipped_steps = 0;
  std::int64_t micro_batches = 0;  ///< Finished, over all ranks.
};

/// What some parameters have in place of the config's values, and of their declared group's.
struct GroupSettings {
  /// It takes the place of the schedule too. GroupOptions::lr_scale still multiplies it.
  std::optional<double> lr;
  std::optional<double> weight_decay;
  std::optional<double> beta1;  ///< Under SGD and for Muon's matrices, the momentum.
  std::optional<double> beta2;
  std::optional<double> epsilon;
};

/// Some elements of a trainable parameter, whose state this rank keeps. The views are flat and
/// FP32, and last for one call. They are on the device where the optimizer's state is.
struct OwnPiece {
  Parameter parameter;
  std::int64_t first = 0;  ///< Its place in the flattened parameter.
  ConstView master;
  /// The same memory, where the call may change it.
  std::optional<View> new_master;
  /// Under apply_with(): averaged and clipped.
  std::optional<ConstView> gradient;
  /// One for each add_state(), in that order.
  std::vector<View> state;
  /// The parameter's updates, with the one that apply_with() is making.
  std::int64_t updates = 0;
  /// Of that update, or else of the next.
  double lr = 0;
  double weight_decay = 0;
  Stream stream;  ///< For kernels, on a GPU.
};
using PieceVisitor = std::function<void(const OwnPiece&)>;

/// Local. What Engine::memory() would peak at on rank 0, in a loop that goes forward through the
/// units and back. It allocates nothing of the model's size, and leaves the report's last three
/// members empty. Throws InputError if the config cannot hold on these ranks.
ZERORT_API MemoryReport plan_memory(const Config& config, const Model& model, int ranks,
                                    int ranks_per_host);

/// Owns a model's weights, gradients and optimizer state, and the traffic between ranks.
///
/// Every call is thread-safe. A malformed local call throws InputError, and fails the step as
/// fail_step() does.
class ZERORT_API Engine {
 public:
  /// Collective. Throws InputError on every rank if their configs or models differ.
  Engine(const World& world, const Config& config, const Model& model, EngineOptions options = {});
  Engine(Engine&&) noexcept = default;
  Engine& operator=(Engine&&) noexcept = default;

  // The batch

  /// Local. The number of this rank's next micro-batch, counted from 0 over all ranks and steps.
  /// None when a short last round leaves this rank idle: it then gives no gradient, but still
  /// opens the same scopes and calls step().
  std::optional<std::int64_t> micro_batch() const;
  /// Local. Says that this rank has no data for its micro-batch. It is then idle for the round, and
  /// the average leaves that micro-batch out. The ranks of a tensor group skip together.
  void skip_micro_batch();
  /// Local. The samples used so far, over all ranks. Unlike a product of the counts here, it stays
  /// right when a job resumes with another micro-batch size.
  std::int64_t samples() const;
  /// Local. Samples in a micro-batch.
  std::int64_t micro_batch_size() const;
  /// Local. Over all ranks.
  std::int64_t micro_batches_per_step() const;
  /// Local. What to multiply the loss by before the backward pass: 1, except under FP16.
  double loss_scale() const;

  // Weights

  /// Collective at stage 3, and otherwise local.
  [[nodiscard]] Scope forward(const Unit& unit, Stream stream = {});
  [[nodiscard]] Scope backward(const Unit& unit, Stream stream = {});
  /// Collective at stage 3. The whole model, so that one rank can sample alone.
  [[nodiscard]] Scope gather_all(Stream stream = {});
  /// Local. Below stage 3 this needs no scope, and the address never changes. At stage 3 it throws
  /// unless the parameter is kept gathered or is in an open scope.
  ConstView weights(Parameter parameter) const;
  /// Local. Rises whenever the weights change: by an update, a write or a load.
  std::int64_t version(Parameter parameter) const;

  // Gradients, of the undivided loss of one micro-batch. Each of these may wait for peers.

  /// Local. Lends the buffer to write a gradient into.
  [[nodiscard]] Gradient gradient(Parameter parameter, Fill fill = Fill::zeros, Stream stream = {});
  /// Local. The hook: the gradient is reduced, added and released, in its turn.
  void gradient_ready(Gradient gradient, Stream stream = {});
  /// Local. The hook, for a buffer of the caller's. `release` is called once work on `stream` may
  /// reuse the buffer: before step() returns, and at once if this call throws InputError.
  void gradient_ready(Parameter parameter, const ConstView& gradient, std::function<void()> release,
                      Stream stream = {});
  /// Local. Says early that this rank has no gradient for it, so that later ones need not wait.
  void gradient_unused(Parameter parameter);
  /// Local. For a parameter whose unit gets no backward scope at stage 3. After begin_backward(),
  /// this rank gives its gradient, if it has one, within `moves` openings and closings of scopes.
  /// All ranks name the same parameters before their first pass, and may then differ in `moves`.
  void expect_gradient(Parameter parameter, std::int64_t moves);
  /// Collective at stage 3. Agrees on when to reduce the gradients that expect_gradient() has
  /// named.
  void begin_backward();
  /// Collective. Reduces and releases every gradient now, and not in step(). If all ranks then run
  /// another backward pass before step(), its gradients are added to the same micro-batch's.
  void end_backward();

  // The step

  /// Collective. Ends a micro-batch, and at a boundary updates the weights.
  StepResult step(const StepOptions& options = {});
  /// Collective. The first half of step(). At a boundary it returns the gradient's norm, and
  /// apply() or discard() must follow.
  std::optional<double> finish_gradients(const StepOptions& options = {});
  /// Collective.
  StepResult apply(Stream stream = {});
  StepResult discard();
  /// Local. Says that this rank's micro-batch went wrong. The next boundary discards the step and
  /// throws InputError with `cause` on every rank, after which training can go on.
  void fail_step(std::string_view cause);
  /// Local, with the same value on every rank. Takes the place of the config's rate and schedule.
  void set_learning_rate(double lr);
  /// Local. The rate of the next update, for the parameters that have none of their own.
  double learning_rate() const;

  // Changing what is trained. These belong between steps.

  /// Collective, with the same shared parameters on every rank. Frees their masters, moments and
  /// sums, and leaves their weights and all else as it is.
  void freeze(const std::vector<Parameter>& parameters);
  /// The same the other way. Their masters start from their weights, and their other state from 0.
  void unfreeze(const std::vector<Parameter>& parameters);
  /// Local.
  bool frozen(Parameter parameter) const;
  /// Local, with the same values on every rank. Replaces what an earlier call gave these
  /// parameters.
  void set_group(const std::vector<Parameter>& parameters, const GroupSettings& settings);
  /// Collective. The schedule and samples() follow.
  void set_progress(const Progress& progress);
  /// Local. How often the parameter has been updated, which Adam's bias correction goes by.
  std::int64_t updates(Parameter parameter) const;
  /// Local, with the same value on every rank.
  void set_updates(Parameter parameter, std::int64_t updates);

  // State and rules of your own

  /// Collective, between steps. One more FP32 value for each trainable element, which starts at 0
  /// and is sharded and saved like a moment. Returns its place in OwnPiece::state.
  std::size_t add_state(std::string name);
  /// Local. Calls `visit` on all of this rank's pieces, after the work on `stream`.
  void visit_pieces(const PieceVisitor& visit, Stream stream = {});
  /// Collective, between steps. The same, but `edit` may change the masters, and the weights
  /// follow.
  void edit_pieces(const PieceVisitor& edit, Stream stream = {});
  /// Collective. apply(), with `update` in place of the config's rule.
  StepResult apply_with(const PieceVisitor& update, Stream stream = {});

  // Curves, for the config's `tensorboard` and `csv_monitor`. Each of these is local.

  /// Whether either is on. If not, what is recorded is dropped, and need not be computed.
  bool monitoring() const;
  /// The loss whose gradient this micro-batch gives, without the loss scale. It is averaged as that
  /// gradient is: calls within a micro-batch add up, and an idle rank's do not count.
  void record_loss(double loss);
  /// A step's point is the mean of what any ranks have recorded under `name` since the step before.
  void record(std::string_view name, double value);

  // Whole tensors, in FP32 on the host

  /// Collective. Every rank gets all the values. Local for a rank-local parameter.
  void read(Parameter parameter, Field field, std::span<float> values);
  /// Collective, with the same values on every rank. Local for a rank-local parameter.
  void write(Parameter parameter, Field field, std::span<const float> values);

  // Each of these is local.

  /// The ranks that share this rank's tensor slices, and those that share its micro-batch.
  const World& data_group() const;
  const World& tensor_group() const;
  Progress progress() const;
  MemoryReport memory() const;
  TimeReport times() const;

 private:
  friend struct Runtime;
  explicit Engine(std::shared_ptr<Runtime> runtime);
  Scope open(const Unit* unit, bool backward, Stream stream);

  std::shared_ptr<Runtime> runtime_;
};

}  // namespace zerort
