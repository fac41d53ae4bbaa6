// A model's names, shapes and initial values, with no storage. Every call here is local.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "zerort/view.hpp"

namespace zerort {

struct ModelSpec;

/// Names one thing in one model, and in the engines made from that model.
template <class Kind>
class Handle {
 public:
  Handle() = default;
  bool operator==(const Handle&) const = default;

 private:
  friend struct ModelSpec;
  Handle(const ModelSpec* model, std::size_t index) : model_(model), index_(index) {}

  const ModelSpec* model_ = nullptr;
  std::size_t index_ = 0;
};

using Parameter = Handle<struct ParameterSpec>;
/// Parameters with a rate and a decay of their own. The default group has the config's.
using Group = Handle<struct GroupOptions>;

struct GroupOptions {
  /// The group's rate, as a multiple of the one that the config, its schedule or the loop sets.
  double lr_scale = 1;
  std::optional<double> weight_decay;
};

enum class Placement : std::uint8_t {
  replicated,      ///< The same tensor on every rank.
  tensor_sharded,  ///< Each tensor-parallel rank declares its own equal slice, under one name.
  rank_local,      ///< Held and updated by this rank alone, such as an expert. Never communicated.
};

struct ParameterOptions {
  /// Writes the initial values, which are otherwise zeros. The engine calls it once, in the order
  /// of declaration, on the first rank that holds the tensor.
  std::function<void(std::span<float>)> init;
  Group group;
  /// f32, bf16 or f16, where it is not the config's.
  std::optional<DType> type;
  /// A frozen parameter takes no gradient, and has no master or optimizer state.
  bool frozen = false;
  /// When no rank gives a gradient in a step, leave the parameter as it is, as PyTorch does.
  /// Otherwise it is updated with zeros, as in DeepSpeed.
  bool skip_if_unused = false;
  Placement placement = Placement::replicated;
  /// The dimension along which the slices of a tensor_sharded parameter join.
  int split_dimension = 0;
};

/// Parameters that are gathered together at stage 3, such as a layer's.
class ZERORT_API Unit {
 public:
  Unit() = default;

  /// Throws InputError for a name that is taken.
  Parameter add(std::string name, const Shape& shape, ParameterOptions options = {});
  /// A parameter that is frozen for good, such as a quantized matrix. `options.type` is an integer
  /// type, and `init` takes the place of `options.init`, with a host view of that type.
  Parameter add_integers(std::string name, const Shape& shape, ParameterOptions options,
                         std::function<void(const View&)> init = {});
  /// Makes `parameter` part of this unit too, under a second name. It keeps one set of weights,
  /// and takes one gradient: the sum over its uses.
  void tie(std::string name, Parameter parameter);

 private:
  friend struct ModelSpec;
  Unit(std::shared_ptr<ModelSpec> model, std::size_t index);

  std::shared_ptr<ModelSpec> model_;
  std::size_t index_ = 0;
};

/// Declare units and parameters in the order of the forward pass. Gradients are reduced in the
/// reverse of it, so one that comes in that order is released at once.
class ZERORT_API Model {
 public:
  Model();
  Model(Model&&) noexcept = default;
  Model& operator=(Model&&) noexcept = default;

  Unit add_unit(std::string name);
  Group add_group(const GroupOptions& options);
  /// Memory of the caller's, such as BatchNorm's statistics, that checkpoints save and restore.
  /// It must outlive the engine.
  void add_buffer(std::string name, const View& values);
  /// The same for memory that may move: each save, load and export asks `locate` where it is.
  void add_buffer(std::string name, std::function<View()> locate);

 private:
  friend struct ModelSpec;

  std::shared_ptr<ModelSpec> spec_;
};

}  // namespace zerort
