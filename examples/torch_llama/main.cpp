// Fine-tunes a model of the Llama family. llama.hpp has the model, and training/ its flags and
// files. The loop is in common/lm/.
#include "common/lm/torch_memory.hpp"
#include "common/lm/torch_network.hpp"
#include "common/lm/train.hpp"
#include "common/program.hpp"
#include "torch_llama/llama.hpp"
#include "torch_llama/training/job.hpp"

int main(int argc, char** argv) {
  lm::reuse_tensor_memory();
  example::Program program("torch_llama", "Fine-tunes a Llama, SmolLM2 or Qwen2 with LibTorch.");
  llama::Options options;
  options.add_to(program);
  return program.run(argc, argv, [&](zerort::World& world, zerort::Config& config) {
    const llama::Job job(world, config, options);
    lm::TorchNetwork<llama::Llama> network(world, job, job.architecture, job.lora,
                                           options.recompute);
    if (lm::train(world, job, network)) job.result.write(world, network);
  });
}
