#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>
#include <zerort/torch.hpp>

#include "bound_scope.hpp"
#include "declaration.hpp"
#include "tape.hpp"

namespace zerort {

class TorchGeneration;
class TorchIntake;

/// What a trainer, its units and their scopes share.
class TorchState : public std::enable_shared_from_this<TorchState> {
 public:
  using Warn = std::function<void(const std::string&)>;

  /// Collective.
  static std::shared_ptr<TorchState> start(const World& world, const Config& config,
                                           torch::nn::Module& module, TorchOptions options);
  TorchState(c10::Device device, int stage, TorchDeclaration declared, Engine engine, Warn warn);
  ~TorchState();

  /// No unit stands for the whole model.
  TorchScope gather(std::optional<std::size_t> unit);
  void generate(const std::function<void()>& body);
  StepResult step(StepOptions options);
  void set_frozen(const std::vector<at::Tensor>& parameters, bool frozen);

  Engine& engine();
  c10::Device device() const { return device_; }
  Parameter parameter(const std::string& name) const;

  // For a backward pass.

  int stage() const { return stage_; }
  TorchDeclaration& declared() { return declared_; }
  TorchTape& tape() { return tape_; }
  std::optional<std::int64_t> micro_batch() const { return engine_.micro_batch(); }
  /// Whether at stage 3 it has no backward scope to wait for.
  bool is_outside(const TorchWeight& weight) const { return outside_.contains(&weight); }
  /// Collective. A scope that stays off the tape.
  std::shared_ptr<BoundScope> open(std::optional<std::size_t> unit, bool backward, Stream stream);
  /// Why backward() has refused its loss. The step fails, unless another loss comes in its place.
  void note_refusal(std::optional<std::string> cause) { round().refusal = std::move(cause); }
  /// Whether step() should have come between the last backward pass and this graph's forward pass.
  bool lacks_step(const TorchGraph& graph);
  /// Fails the step, and leaves the backward pass to the engine.
  void refuse_backward(const std::string& cause);
  /// False if there is nothing to do.
  bool start_backward(const TorchGraph& graph);
  /// Throws InputError if the program has changed the module behind the engine's back.
  void check_module();
  void fail_backward(const std::string& cause);
  /// An exception has left a unit. The step fails, unless a backward pass follows.
  void note_interruption() { round_.interrupted = true; }

  /// Takes the gradients, while this trainer's backward pass runs.
  TorchIntake* intake = nullptr;

 private:
  /// What the program has done since the last micro-batch ended.
  struct Round {
    /// Progress::micro_batches, which tells when the program has ended it on the engine itself.
    std::int64_t number = 0;
    /// Whether a forward pass has used a weight, since the last backward pass if there was one.
    bool forward = false;
    /// The next node's number when the last backward pass began.
    std::optional<std::uint64_t> backward;
    bool interrupted = false;
    bool failed = false;
    std::optional<std::string> refusal;
  };

  Round& round();
  void attach();
  void note_use(TorchWeight& weight);
  void note_gradient(TorchWeight& weight);
  void fail_if_unfinished();

  c10::Device device_;
  int stage_;
  TorchDeclaration declared_;
  Engine engine_;
  Warn warn_;
  /// The units that stay gathered. The engine keeps an open scope's weights up to date.
  std::vector<Scope> standing_;
  std::set<const TorchWeight*> outside_;
  TorchTape tape_;
  Round round_;
  std::set<std::string> latecomers_;
  bool warned_of_no_backward_ = false;
  TorchGeneration* generation_ = nullptr;
};

struct TorchScope::Open {
  Open(std::shared_ptr<TorchState> owner, std::shared_ptr<BoundScope> opened)
      : state(std::move(owner)), bound(std::move(opened)) {}
  ~Open() {
    if (!visit) return;
    state->tape().leave(*visit);
    if (visit->recorded && std::uncaught_exceptions() > exceptions) state->note_interruption();
  }

  std::shared_ptr<TorchState> state;
  std::shared_ptr<BoundScope> bound;
  std::optional<TorchVisit> visit;
  int exceptions = std::uncaught_exceptions();
};

}  // namespace zerort
