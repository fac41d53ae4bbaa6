#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>
#include <zerort/torch.hpp>

#include "declaration.hpp"

namespace zerort {

/// What a trainer, its units and their scopes share.
///
/// C++ modules have no hooks, so stage 3 keeps a tape: where, among autograd's nodes, the forward
/// pass entered and left each unit. The backward pass rewinds it as the nodes run. Every rank thus
/// opens the same scopes in the same order, whichever units its own loss depends on.
class TorchState : public std::enable_shared_from_this<TorchState> {
 public:
  using Warn = std::function<void(const std::string&)>;

  /// Collective.
  static std::shared_ptr<TorchState> start(const World& world, const Config& config,
                                           torch::nn::Module& module, TorchOptions options);
  TorchState(c10::Device device, TorchDeclaration declared, Engine engine, Warn warn);
  ~TorchState();

  /// No unit stands for the whole model.
  TorchScope gather(std::optional<std::size_t> unit);
  void backward(const at::Tensor& loss);
  StepResult step(StepOptions options);

  Engine& engine();
  c10::Device device() const { return device_; }
  Parameter parameter(const std::string& name) const;

 private:
  friend struct TorchScope::Open;
  class BoundScope;
  class Rewinder;

  /// The forward pass entered or left a unit, just before it recorded node `node`.
  struct Crossing {
    std::size_t unit = 0;
    bool entered = false;
    std::uint64_t node = 0;
    Stream stream;
  };

  /// What the program has done since the last micro-batch ended.
  struct Round {
    /// Progress::micro_batches, which tells when the program has ended it on the engine itself.
    std::int64_t number = 0;
    std::vector<Crossing> tape;
    bool forward = false;
    bool backward = false;
    /// Why backward() refused its loss. The step fails, unless another loss comes in its place.
    std::optional<std::string> refusal;
  };

  Round& round();
  void attach(bool sharded);
  void check_module();
  void hand_over(const TorchWeight& weight, const at::Tensor& gradient);
  void run_autograd(const at::Tensor& loss, Rewinder& rewinder);
  void fail_if_unfinished();

  c10::Device device_;
  TorchDeclaration declared_;
  Engine engine_;
  Warn warn_;
  /// The units that stay gathered. The engine keeps an open scope's weights up to date.
  std::vector<Scope> standing_;
  /// At stage 3, their weights that train.
  std::set<std::size_t> outside_;
  Round round_;
  std::set<std::string> latecomers_;
  int whole_model_scopes_ = 0;
  bool in_backward_ = false;
};

/// An engine's scope, with the module's tensors pointing into it.
class TorchState::BoundScope {
 public:
  BoundScope(TorchDeclaration& declared, std::optional<std::size_t> unit, Scope scope);
  ~BoundScope();
  BoundScope(const BoundScope&) = delete;
  BoundScope& operator=(const BoundScope&) = delete;

  /// Collective. Lets the engine start on the gradients of a backward scope.
  void close() { scope_.close(); }

 private:
  std::vector<TorchWeight*> weights_;
  Scope scope_;
};

struct TorchScope::Open {
  Open(std::shared_ptr<TorchState> owner, std::optional<std::size_t> gathered, Stream used);
  ~Open();

  std::shared_ptr<TorchState> state;
  std::optional<std::size_t> unit;
  Stream stream;
  bool taped;
  TorchState::BoundScope bound;
};

}  // namespace zerort
