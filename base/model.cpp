#include <algorithm>
#include <cmath>
#include <utility>

#include "base/blocks.hpp"
#include "base/fail.hpp"
#include "base/model_spec.hpp"

namespace zerort {
namespace {

void check_split(const std::string& name, const Shape& shape, const ParameterOptions& options) {
  const auto dimensions = std::ssize(shape.extents());
  if (options.placement == Placement::tensor_sharded &&
      (options.split_dimension < 0 || options.split_dimension >= dimensions)) {
    fail("parameter '{}' is split along dimension {}, which its shape {} does not have", name,
         options.split_dimension, shape.to_string());
  }
}

ModelSpec& declared(const std::shared_ptr<ModelSpec>& model) {
  if (!model) fail("this Unit is empty, or this Model has been moved from");
  return *model;
}

std::string describe(const ParameterSpec& parameter, const ModelSpec& model) {
  const ParameterOptions& options = parameter.options;
  const GroupOptions& group = model.groups[parameter.group];
  std::string line = fmt::format("parameter '{}' {} {}", parameter.name,
                                 parameter.shape.to_string(), name_of(parameter.type()));
  for (const std::size_t unit : parameter.units) {
    line += fmt::format(", in unit '{}'", model.units[unit].name);
  }
  for (const std::string& name : parameter.tied_names) line += fmt::format(", tied to '{}'", name);
  if (options.frozen) line += ", frozen";
  if (options.skip_if_unused) line += ", skipped if unused";
  if (options.placement == Placement::tensor_sharded) {
    line += fmt::format(", split along dimension {}", options.split_dimension);
  }
  if (group.lr_scale != 1) line += fmt::format(", lr_scale {}", group.lr_scale);
  if (group.weight_decay) line += fmt::format(", weight_decay {}", *group.weight_decay);
  return line;
}

}  // namespace

Model::Model() : spec_(std::make_shared<ModelSpec>()) {}

Unit Model::add_unit(std::string name) { return ModelSpec::add_unit(spec_, std::move(name)); }

Group Model::add_group(const GroupOptions& options) { return declared(spec_).add_group(options); }

void Model::add_buffer(std::string name, const View& values) {
  add_buffer(std::move(name), [values] { return values; });
}

void Model::add_buffer(std::string name, std::function<View()> locate) {
  if (!locate) fail("the buffer '{}' was given no function to locate it", name);
  declared(spec_).claim_name(name);
  spec_->buffers.push_back({std::move(name), std::move(locate)});
}

Unit::Unit(std::shared_ptr<ModelSpec> model, std::size_t index)
    : model_(std::move(model)), index_(index) {}

Parameter Unit::add(std::string name, const Shape& shape, ParameterOptions options) {
  if (options.type && !is_parameter_type(*options.type)) {
    fail("parameter '{}' has the type {}; it must be fp32, bf16 or fp16{}", name,
         name_of(*options.type),
         is_integer_type(*options.type) ? ", or be added by add_integers()" : "");
  }
  return declared(model_).add_parameter(index_, {std::move(name), {}, shape, std::move(options)});
}

Parameter Unit::add_integers(std::string name, const Shape& shape, ParameterOptions options,
                             std::function<void(const View&)> init) {
  if (!options.type || !is_integer_type(*options.type)) {
    fail("add_integers() needs an integer type for parameter '{}'", name);
  }
  if (options.init) fail("parameter '{}' has integers, so options.init cannot write them", name);
  options.frozen = true;
  return declared(model_).add_parameter(
      index_, {std::move(name), {}, shape, std::move(options), 0, {}, std::move(init)});
}

void Unit::tie(std::string name, Parameter parameter) {
  ModelSpec& model = declared(model_);
  const std::size_t index = model.index_of(parameter);
  model.claim_name(name);
  ParameterSpec& spec = model.parameters[index];
  spec.tied_names.push_back(std::move(name));
  if (std::ranges::binary_search(spec.units, index_)) return;
  spec.units.insert(std::upper_bound(spec.units.begin(), spec.units.end(), index_), index_);
  model.units[index_].parameters.push_back(index);
}

ModelSpec ModelSpec::snapshot(const Model& model, DType default_type) {
  ModelSpec copy = declared(model.spec_);
  copy.original_ = model.spec_;
  for (ParameterSpec& parameter : copy.parameters) {
    parameter.options.type = parameter.options.type.value_or(default_type);
  }
  return copy;
}

std::size_t ModelSpec::index_of(Parameter parameter) const {
  if (parameter.model_ != identity()) fail("this Parameter is empty, or belongs to another Model");
  if (parameter.index_ >= parameters.size()) {
    fail("parameter '{}' was declared after the engine was made",
         identity()->parameters[parameter.index_].name);
  }
  return parameter.index_;
}

std::size_t ModelSpec::index_of(const Unit& unit) const {
  if (unit.model_.get() != identity()) fail("this Unit is empty, or belongs to another Model");
  if (unit.index_ >= units.size()) {
    fail("unit '{}' was declared after the engine was made", identity()->units[unit.index_].name);
  }
  return unit.index_;
}

std::size_t ModelSpec::index_of(Group group, const std::string& parameter) const {
  if (group.model_ != nullptr && group.model_ != this) {
    fail("the group of parameter '{}' belongs to another Model", parameter);
  }
  return group.index_;
}

std::vector<std::size_t> ModelSpec::trainable_parameters() const {
  std::vector<std::size_t> indices;
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    if (parameters[index].trainable()) indices.push_back(index);
  }
  return indices;
}

std::vector<std::string> ModelSpec::description() const {
  std::vector<std::string> lines;
  for (std::size_t unit = 0; unit < units.size(); ++unit) {
    for (const std::size_t index : units[unit].parameters) {
      const ParameterSpec& parameter = parameters[index];
      if (!parameter.local() && parameter.units.front() == unit) {
        lines.push_back(describe(parameter, *this));
      }
    }
  }
  return lines;
}

void ModelSpec::claim_name(const std::string& name) {
  if (name.empty()) fail("a parameter or buffer needs a name");
  if (!names_.insert(name).second) fail("the model already has a tensor named '{}'", name);
}

Unit ModelSpec::add_unit(const std::shared_ptr<ModelSpec>& model, std::string name) {
  if (!declared(model).unit_names_.insert(name).second) {
    fail("the model already has a unit named '{}'", name);
  }
  model->units.push_back({std::move(name), {}});
  return {model, model->units.size() - 1};
}

Parameter ModelSpec::add_parameter(std::size_t unit, ParameterSpec parameter) {
  check_split(parameter.name, parameter.shape, parameter.options);
  parameter.group = index_of(parameter.options.group, parameter.name);
  parameter.units = {unit};
  claim_name(parameter.name);
  units[unit].parameters.push_back(parameters.size());
  parameters.push_back(std::move(parameter));
  return handle(parameters.size() - 1);
}

Group ModelSpec::add_group(const GroupOptions& options) {
  const auto check = [](std::string_view name, double value) {
    if (!std::isfinite(value) || value < 0) {
      fail("a group's {} is {}; it must be a finite number, 0 or more", name, value);
    }
  };
  check("lr_scale", options.lr_scale);
  check("weight_decay", options.weight_decay.value_or(0));
  groups.push_back(options);
  return {this, groups.size() - 1};
}

}  // namespace zerort
