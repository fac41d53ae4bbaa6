// What a Model has been told.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <unordered_set>
#include <vector>

#include "zerort/model.hpp"

namespace zerort {

struct ParameterSpec {
  std::string name;
  std::vector<std::string> tied_names;
  Shape shape;
  /// `options.type` is always set in an engine's copy.
  ParameterOptions options;
  std::size_t group = 0;
  /// The units that use it, in order: more than one if it is tied.
  std::vector<std::size_t> units;
  std::function<void(const View&)> init_integers;

  std::int64_t elements() const { return shape.elements(); }
  DType type() const { return *options.type; }
  bool trainable() const { return !options.frozen; }
  bool local() const { return options.placement == Placement::rank_local; }
};

struct UnitSpec {
  std::string name;
  std::vector<std::size_t> parameters;
};

struct BufferSpec {
  std::string name;
  std::function<View()> locate;
};

struct ModelSpec {
  std::vector<ParameterSpec> parameters;
  std::vector<UnitSpec> units;
  std::vector<GroupOptions> groups{GroupOptions{}};
  std::vector<BufferSpec> buffers;
  /// The names of the caller's own state, in an engine's copy.
  std::vector<std::string> states;

  /// A copy that later declarations do not change, in which every parameter has a type.
  static ModelSpec snapshot(const Model& model, DType default_type);

  /// Each throws InputError for a handle that is empty or from another model.
  std::size_t index_of(Parameter parameter) const;
  std::size_t index_of(const Unit& unit) const;
  Parameter handle(std::size_t parameter) const { return {identity(), parameter}; }

  std::vector<std::size_t> trainable_parameters() const;

  /// A line for each thing that all ranks must declare alike.
  std::vector<std::string> description() const;

 private:
  friend class Model;
  friend class Unit;

  const ModelSpec* identity() const { return original_ ? original_.get() : this; }
  void claim_name(const std::string& name);
  static Unit add_unit(const std::shared_ptr<ModelSpec>& model, std::string name);
  Parameter add_parameter(std::size_t unit, ParameterSpec parameter);
  Group add_group(const GroupOptions& options);
  std::size_t index_of(Group group, const std::string& parameter) const;

  // A snapshot keeps its model alive, so that no other model can take the handles' address.
  std::shared_ptr<const ModelSpec> original_;
  std::unordered_set<std::string> names_;
  std::unordered_set<std::string> unit_names_;
};

}  // namespace zerort
