// One step through zerort::torch, read back through zerort::eigen.
#include <torch/nn/module.h>

#include <zerort/eigen.hpp>
#include <zerort/torch.hpp>

int main(int /*argc*/, char** argv) {
  const auto world = zerort::World::from_environment();
  torch::nn::Module module;
  const at::Tensor weight = module.register_parameter("weight", torch::zeros({2, 3}));
  zerort::TorchTrainer trainer(world, zerort::Config::load(argv[1]), module);

  // The mean gradient is 2, and the rate 0.1.
  trainer.backward(weight.sum() * (world.rank() == 0 ? 1 : 3));
  trainer.step();
  return zerort::eigen::map<float>(zerort::view_of(weight)).isConstant(-0.2F) ? 0 : 1;
}
