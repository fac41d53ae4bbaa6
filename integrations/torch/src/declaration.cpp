#include "declaration.hpp"

#include <torch/nn/module.h>

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <utility>

#include "graph.hpp"
#include "tensors.hpp"

namespace zerort {
namespace {

bool mixes_types(std::vector<at::Tensor> tensors) {
  std::erase_if(tensors, [](const at::Tensor& tensor) { return !tensor.is_floating_point(); });
  return std::any_of(tensors.begin(), tensors.end(), [&](const at::Tensor& tensor) {
    return tensor.scalar_type() != tensors.front().scalar_type();
  });
}

/// A GPU reduces a whole unit at once, so a long run of parameters outside every TorchUnit must be
/// several, or all its gradients would wait for the last.
std::int64_t longest_run_of(const Config& config) {
  constexpr double kGpuBucket = 1 << 24;
  const std::string bucket = config.get("zero_optimization.reduce_bucket_size").value_or("inf");
  return static_cast<std::int64_t>(std::min(std::strtod(bucket.c_str(), nullptr), kGpuBucket));
}

std::optional<c10::ScalarType> buffer_type_of(const Config& config) {
  const std::optional<std::string> name = config.get("data_types.buffer_dtype");
  for (const DType type : {DType::f32, DType::bf16, DType::f16}) {
    if (name == name_of(type)) return to_scalar_type(type);
  }
  return std::nullopt;
}

bool is_rounded(const at::Tensor& cast, const at::Tensor& original) {
  return !cast.to(original.options()).allclose(original, 0, 0, /*equal_nan=*/true);
}

void check_parameter(const std::string& name, const at::Tensor& tensor) {
  const auto expect = [&](bool holds, const std::string& fault) {
    if (!holds) throw InputError("parameter '" + name + "' " + fault);
  };
  expect(tensor.is_floating_point() || to_dtype(tensor.scalar_type()),
         c10::str("has the type ", tensor.scalar_type(),
                  "; it must be a floating-point one, or uint8, int8, int32 or int64"));
  expect(tensor.layout() == c10::kStrided, "is sparse; it must be dense");
  expect(tensor.is_cpu() || tensor.is_cuda(),
         c10::str("is on ", tensor.device(), "; it must be on cpu or cuda"));
  expect(tensor.is_leaf(), "is computed from other tensors; it must be a leaf");
  expect(!gradients_are_taken(tensor),
         "already belongs to a TorchTrainer, or has another hook after accumulation");
}

/// Walks a module's tree, in the order of registration.
class Declarer {
 public:
  Declarer(TorchDeclaration& declared, const TorchOptions& options, const Config& config,
           bool mixed, c10::Device device)
      : declared_(declared),
        options_(options),
        type_(mixed ? std::nullopt : std::optional(config.dtype())),
        buffer_type_(buffer_type_of(config)),
        longest_run_(longest_run_of(config)),
        device_(device) {}

  void visit(torch::nn::Module& module, const std::string& path, std::optional<std::size_t> unit) {
    if (auto* own = dynamic_cast<TorchUnit*>(&module)) unit = unit_of(*own, path);
    const std::string prefix = path.empty() ? path : path + ".";
    const std::size_t first_buffer = declared_.buffers.size();

    // Kernels such as BatchNorm's want their statistics in their weights' type.
    std::optional<c10::ScalarType> cast;
    for (const auto& item : module.named_parameters(/*recurse=*/false)) {
      const c10::ScalarType type =
          add(prefix + item.key(), item.value(), unit ? *unit : outside(item.value()));
      if (type != item.value().scalar_type()) cast = type;
    }
    for (const auto& item : module.named_buffers(/*recurse=*/false)) {
      add_buffer(prefix + item.key(), item.value(), cast);
    }
    for (const auto& item : module.named_children()) {
      visit(*item.value(), prefix + item.key(), unit);
    }
    if (first_buffer == declared_.buffers.size() || !is_local(module)) return;
    for (auto& buffer : std::span(declared_.buffers).subspan(first_buffer)) buffer.local = true;
  }

 private:
  struct Known {
    std::size_t index = 0;
    c10::ScalarType type = c10::kFloat;
    bool local = false;
  };

  bool is_local(const torch::nn::Module& module) const {
    const std::vector<at::Tensor> parameters = module.parameters();
    return !parameters.empty() && std::ranges::all_of(parameters, [&](const at::Tensor& tensor) {
      return known_.at(tensor.unsafeGetTensorImpl()).local;
    });
  }

  std::size_t unit_of(TorchUnit& module, const std::string& path) {
    const auto [known, is_new] = units_.try_emplace(&module, declared_.units.size());
    if (is_new) {
      declared_.units.push_back({declared_.model.add_unit(path.empty() ? "(all)" : path), &module});
    }
    return known->second;
  }

  /// Each run between two units is a unit too, so that the engine sees the forward pass's order.
  std::size_t outside(const at::Tensor& tensor) {
    auto& units = declared_.units;
    if (units.empty() || units.back().module != nullptr || run_ >= longest_run_) {
      run_ = 0;
      units.push_back({declared_.model.add_unit(c10::str("(outside ", units.size(), ")"))});
    }
    run_ += tensor.numel();
    return units.size() - 1;
  }

  c10::ScalarType add(const std::string& name, const at::Tensor& tensor, std::size_t unit) {
    TorchDeclaration::Members& members = declared_.units[unit];
    const auto [entry, is_new] = known_.try_emplace(tensor.unsafeGetTensorImpl());
    Known& known = entry->second;
    if (is_new) {
      known = declare(name, tensor, members.unit);
    } else {
      members.unit.tie(name, declared_.weights[known.index].handle());
    }
    members.weights.push_back(known.index);
    members.shared = members.shared || !known.local;
    declared_.handles[name] = declared_.weights[known.index].handle();
    return known.type;
  }

  Known declare(const std::string& name, const at::Tensor& tensor, Unit& unit) {
    check_parameter(name, tensor);
    check_own_memory(name, tensor);
    TorchParameter parameter{name, tensor};
    ParameterOptions& options = parameter.options;
    options.frozen = !tensor.requires_grad();
    const bool floats = tensor.is_floating_point();
    options.type = type_ && floats ? type_ : to_dtype(tensor.scalar_type());
    const auto copy_to = [tensor](void* values, c10::ScalarType type) {
      at::from_blob(values, tensor.sizes(), type).copy_(tensor.variable_data());
    };
    if (floats) options.init = [=](std::span<float> values) { copy_to(values.data(), at::kFloat); };
    if (options_.configure) options_.configure(parameter);
    if (!options.type) throw InputError("parameter '" + name + "' must be fp32, bf16 or fp16");
    options.group = group_of(parameter.group);

    const auto integers = [=](const View& values) {
      copy_to(values.address(), to_scalar_type(values.type()));
    };
    const Parameter handle = floats ? unit.add(name, shape_of(tensor), options)
                                    : unit.add_integers(name, shape_of(tensor), options, integers);
    declared_.weights.emplace_back(name, tensor, handle, *options.type, options.frozen || !floats);
    return {declared_.weights.size() - 1, to_scalar_type(*options.type),
            options.placement == Placement::rank_local};
  }

  /// Such a pair has two gradients, and would come apart at the first step.
  void check_own_memory(const std::string& name, const at::Tensor& tensor) {
    if (tensor.numel() == 0) return;
    const auto [first, is_new] = addresses_.try_emplace(tensor.const_data_ptr(), name);
    if (is_new) return;
    throw InputError("parameters '" + first->second + "' and '" + name + "' are two tensors on " +
                     "the same memory; to tie them, register one tensor under both names");
  }

  Group group_of(const GroupOptions& options) {
    const auto key = std::pair(options.lr_scale, options.weight_decay);
    for (const auto& [other, group] : groups_) {
      if (other == key) return group;
    }
    return groups_.emplace_back(key, declared_.model.add_group(options)).second;
  }

  void add_buffer(const std::string& name, const at::Tensor& tensor,
                  std::optional<c10::ScalarType> cast) {
    if (!known_.try_emplace(tensor.unsafeGetTensorImpl()).second) return;
    check_dense_buffer(name, tensor);
    if (buffer_type_) cast = buffer_type_;
    const c10::ScalarType type = cast && tensor.is_floating_point() ? *cast : tensor.scalar_type();
    const at::Tensor values = tensor.variable_data().to(device_, type).contiguous();
    if (!buffer_type_ && type != tensor.scalar_type() &&
        is_rounded(values, tensor.variable_data())) {
      declared_.rounded.push_back(name);
    }
    declared_.registry->declare_buffer(declared_.model, name, tensor);
    declared_.buffers.push_back({name, tensor, values, !is_persistent(tensor)});
  }

  TorchDeclaration& declared_;
  const TorchOptions& options_;
  std::optional<DType> type_;                   // None: each parameter keeps its own.
  std::optional<c10::ScalarType> buffer_type_;  // None: each follows its module's parameters.
  std::int64_t longest_run_;
  std::int64_t run_ = 0;  // The elements of the last unit outside.
  c10::Device device_;
  std::map<const TorchUnit*, std::size_t> units_;
  std::map<const c10::TensorImpl*, Known> known_;
  std::map<const void*, std::string> addresses_;
  std::vector<std::pair<std::pair<double, std::optional<double>>, Group>> groups_ = {{{1, {}}, {}}};
};

}  // namespace

TorchDeclaration::TorchDeclaration(torch::nn::Module& module, const TorchOptions& options,
                                   const Config& config, c10::Device device)
    : registry(std::make_unique<TorchRegistry>(module)) {
  Declarer(*this, options, config, mixes_types(module.parameters()), device)
      .visit(module, "", std::nullopt);
}

c10::Device device_of(const torch::nn::Module& module) {
  const std::vector<at::Tensor> parameters = module.parameters();
  if (parameters.empty()) {
    throw InputError("the module has no parameters; see register_parameter(), register_module()");
  }
  return parameters.front().device();
}

}  // namespace zerort
