// Small modules, each with something that a sharded trainer could get wrong.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn/module.h>

#include <memory>
#include <string>
#include <vector>
#include <zerort/torch.hpp>

namespace zerort::test {

using at::Tensor;
using torch::nn::Module;

constexpr std::int64_t kWidth = 24;
constexpr std::int64_t kRows = 4;
/// Of a Dense in FP32.
constexpr std::int64_t kUnitBytes = (kWidth + 1) * kWidth * sizeof(float);

/// Ranks are threads here, so they cannot share LibTorch's default generator.
inline Tensor noise(at::IntArrayRef shape, std::uint64_t seed) {
  return at::randn(shape, at::make_generator<at::CPUGeneratorImpl>(seed));
}

/// Its backward pass reads a saved view of the weight, which is what set_data() would leave stale.
struct Dense : Module, TorchUnit {
  explicit Dense(std::uint64_t seed, bool trainable = true)
      : Dense(noise({kWidth, kWidth}, seed) * 0.2, noise({kWidth}, seed + 100) * 0.1, trainable) {}
  Dense(const Tensor& matrix, const Tensor& offsets, bool trainable)
      : weight(register_parameter("weight", matrix, trainable)),
        bias(register_parameter("bias", offsets, trainable)) {}

  Tensor forward(const Tensor& x) const {
    const auto scope = gather();
    return at::linear(x.to(weight.scalar_type()), weight, bias).tanh();
  }

  Tensor weight, bias;
};

struct Net : Module {
  /// `number` is the micro-batch's.
  virtual Tensor forward(const Tensor& x, std::int64_t number) = 0;

  std::shared_ptr<Dense> dense(const std::string& name, std::uint64_t seed, bool trainable = true) {
    return register_module(name, std::make_shared<Dense>(seed, trainable));
  }
};

/// Units, with a skip connection across them and a parameter outside them.
struct Stack : Net {
  Tensor forward(const Tensor& x, std::int64_t /*number*/) override {
    const Tensor skip = first->forward(x) * gain;
    return third->forward(second->forward(skip) + skip) * gain + skip;
  }

  Tensor gain = register_parameter("gain", noise({kWidth}, 9));
  std::shared_ptr<Dense> first = dense("first", 1), second = dense("second", 2),
                         third = dense("third", 3);
};

/// The first and last units have one matrix, and the middle one runs twice.
struct Tied : Net {
  Tensor forward(const Tensor& x, std::int64_t /*number*/) override {
    return last->forward(middle->forward(middle->forward(first->forward(x))));
  }

  std::shared_ptr<Dense> first = dense("first", 1), middle = dense("middle", 2);
  std::shared_ptr<Dense> last =
      register_module("last", std::make_shared<Dense>(first->weight, noise({kWidth}, 3), true));
};

/// A unit of low-rank matrices around a frozen unit.
struct LoraLayer : Module, TorchUnit {
  explicit LoraLayer(std::uint64_t seed)
      : base(register_module("base", std::make_shared<Dense>(seed, false))),
        down(register_parameter("down", noise({kWidth, 2}, seed + 200) * 0.2)),
        up(register_parameter("up", noise({2, kWidth}, seed + 300) * 0.2)) {}

  Tensor forward(const Tensor& x) const {
    const auto scope = gather();
    const Tensor low = x.to(down.scalar_type()).mm(down);
    const Tensor frozen = base->forward(x);
    return frozen + low.mm(up);
  }

  std::shared_ptr<Dense> base;
  Tensor down, up;
};

/// No gradient reaches the first unit, and one passes through the last.
struct Lora : Net {
  Tensor forward(const Tensor& x, std::int64_t /*number*/) override {
    return last->forward(upper->forward(lower->forward(first->forward(x))));
  }

  std::shared_ptr<Dense> first = dense("first", 1, false);
  std::shared_ptr<LoraLayer> lower = register_module("lower", std::make_shared<LoraLayer>(2)),
                             upper = register_module("upper", std::make_shared<LoraLayer>(3));
  std::shared_ptr<Dense> last = dense("last", 4, false);
};

/// Each micro-batch goes through one expert, so ranks differ, and in some steps none uses "rare".
struct Experts : Net {
  Tensor forward(const Tensor& x, std::int64_t number) override {
    const std::size_t chosen = number % 8 == 1 ? 2 : number % 2;
    const Tensor shared = trunk->forward(x);
    Tensor y;
    for (std::size_t index = 0; index < experts.size(); ++index) {
      if (index == chosen) {
        y = experts[index]->forward(shared);
      } else {
        (void)experts[index]->gather();
      }
    }
    return y;
  }

  std::shared_ptr<Dense> trunk = dense("trunk", 1);
  std::vector<std::shared_ptr<Dense>> experts = {dense("even", 2), dense("odd", 3),
                                                 dense("rare", 4)};
};

struct Deep : Net {
  static constexpr int kLayers = 16;

  Deep() {
    for (int layer = 0; layer < kLayers; ++layer) {
      layers.push_back(dense(std::to_string(layer), layer));
    }
    dense("unused", kLayers);
  }

  Tensor forward(const Tensor& x, std::int64_t /*number*/) override {
    Tensor y = x;
    for (const auto& layer : layers) y = layer->forward(y);
    return y;
  }

  std::vector<std::shared_ptr<Dense>> layers;
};

/// With torch::nn::BatchNorm1d's tensors, and a mask of a type that zerort has no name for.
struct BatchNorm : Module, TorchUnit {
  Tensor forward(const Tensor& x) const {
    const auto scope = gather();
    batches.add_(1);
    return at::batch_norm(x, weight, bias, mean, variance, true, 0.1, 1e-5, false) * mask;
  }

  Tensor weight = register_parameter("weight", at::ones({kWidth}));
  Tensor bias = register_parameter("bias", at::zeros({kWidth}));
  Tensor mean = register_buffer("running_mean", at::zeros({kWidth}));
  Tensor variance = register_buffer("running_var", at::ones({kWidth}));
  Tensor batches = register_buffer("num_batches_tracked", at::zeros({}, at::kLong));
  Tensor mask = register_buffer("mask", at::arange(kWidth).gt(1));
};

struct Normed : Net {
  Tensor forward(const Tensor& x, std::int64_t /*number*/) override {
    return last->forward(norm->forward(first->forward(x)));
  }

  std::shared_ptr<Dense> first = dense("first", 1);
  std::shared_ptr<BatchNorm> norm = register_module("norm", std::make_shared<BatchNorm>());
  std::shared_ptr<Dense> last = dense("last", 2);
};

}  // namespace zerort::test
