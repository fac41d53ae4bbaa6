// Sharded training for a torch::nn::Module. Link zerort::torch.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>
#include <zerort/zerort.hpp>

namespace torch::nn {
class Module;
}

namespace zerort {

class TorchState;

/// Local. A contiguous tensor's memory, for World's collectives.
View view_of(const at::Tensor& tensor);
/// Local. LibTorch's current stream on `device`.
Stream current_stream(c10::Device device);

/// Marks a buffer that checkpoints and exports leave out, like `persistent=False`, and returns it.
at::Tensor non_persistent(at::Tensor buffer);

/// Activation checkpointing: `function(input)`, keeping none of its activations. The backward pass
/// runs it again, with the random state and the autocast that it had, so it must capture by value
/// what does not last until then. At stage 3, all the units that it runs are then gathered at once.
at::Tensor recompute(const std::function<at::Tensor(const at::Tensor&)>& function,
                     const at::Tensor& input);

/// Keeps weights gathered until it is dropped.
class TorchScope {
 public:
  TorchScope();
  TorchScope(TorchScope&&) noexcept;
  TorchScope& operator=(TorchScope&&) noexcept;
  ~TorchScope();

 private:
  friend class TorchState;
  struct Open;
  explicit TorchScope(std::unique_ptr<Open> open);

  std::unique_ptr<Open> open_;
};

/// A second base class for a submodule whose parameters stage 3 gathers together, such as a
/// transformer's block. Parameters outside every unit stay gathered.
class TorchUnit {
 public:
  /// Collective at stage 3. Gathers the unit's weights, and a backward pass gathers them
  /// again for whatever was computed while the scope was open. Below stage 3, within gather_all()
  /// and without a trainer, it does nothing.
  [[nodiscard]] TorchScope gather() const;

 protected:
  TorchUnit() = default;
  /// A copy, such as Module::clone() makes, belongs to no trainer.
  TorchUnit(const TorchUnit&) {}
  TorchUnit& operator=(const TorchUnit&) { return *this; }  // NOLINT(bugprone-unhandled-self-*)
  ~TorchUnit() = default;

 private:
  friend class TorchState;

  std::weak_ptr<TorchState> trainer_;
  std::size_t index_ = 0;
};

/// One of the module's parameters, as it is about to be declared.
struct TorchParameter {
  const std::string name;
  const at::Tensor tensor;
  /// As they come, `init` copies the tensor, and `frozen` is !requires_grad(). `type` is the
  /// config's, unless the module already mixes types. `group` is set from the member below.
  ParameterOptions options;
  GroupOptions group;
};

struct TorchOptions {
  /// Called once for each parameter; for a tied one, under its first name.
  std::function<void(TorchParameter&)> configure;
  /// Its `device` is cuda for a module that is on a GPU, and otherwise the config's.
  EngineOptions engine;
};

/// Takes the place of a torch::optim::Optimizer. One thread at a time may use it and its module.
class TorchTrainer {
 public:
  /// Collective. Every rank starts from rank 0's parameters and buffers. The module's parameters
  /// become read-only windows on the engine's weights, of the engine's type and device. If this
  /// throws, the module is as it was. Lowers LibTorch's threads to World::threads(), unless the
  /// program or its environment has chosen their number.
  TorchTrainer(const World& world, const Config& config, torch::nn::Module& module,
               TorchOptions options = {});
  TorchTrainer(TorchTrainer&&) noexcept = default;
  TorchTrainer& operator=(TorchTrainer&&) noexcept = default;
  /// Leaves the module with a copy of each weight that is not sharded.
  ~TorchTrainer() = default;

  /// Collective. In place of loss.backward(), before each step(). `loss` is one micro-batch's,
  /// undivided and unscaled. An idle rank's is ignored, and an undefined one gives no gradient.
  /// Another trainer's module that it passes through takes none either.
  /// If it throws, the next boundary discards the step, and throws InputError on every rank.
  void backward(const at::Tensor& loss);
  /// Collective. Engine::step(), on the current stream unless `options` names another.
  /// With no backward() before it, this rank gives no gradient.
  StepResult step(StepOptions options = {});

  /// Collective at stage 3. The whole model, so that one rank can run or save it alone.
  [[nodiscard]] TorchScope gather_all();
  /// Collective at stage 3. Runs `body` with no gradients, and lets each rank's run the module as
  /// often as it likes. A rank that has finished, or thrown, gathers for the others until all have.
  void generate(const std::function<void()>& body);

  /// Collective, between steps. Engine::freeze() and unfreeze(), which also set `requires_grad`.
  void freeze(const std::vector<at::Tensor>& parameters);
  void unfreeze(const std::vector<at::Tensor>& parameters);

  /// Local. For micro_batch(), checkpoints, the halves of a step and all else.
  Engine& engine();
  /// Local. The engine's handle for a key of named_parameters().
  Parameter parameter(const std::string& name) const;
  /// Local. Where the weights are, and so where the inputs must be.
  c10::Device device() const;

 private:
  friend void backward(const at::Tensor& loss,
                       const std::vector<std::reference_wrapper<TorchTrainer>>& trainers);
  TorchState& state() const;

  std::shared_ptr<TorchState> state_;
};

/// Collective. TorchTrainer::backward() for several trainers, which all take their gradients from
/// one backward pass. Every rank lists them in the same order.
void backward(const at::Tensor& loss,
              const std::vector<std::reference_wrapper<TorchTrainer>>& trainers);

}  // namespace zerort
