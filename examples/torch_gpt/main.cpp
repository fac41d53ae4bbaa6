// The program gpt, with LibTorch's arithmetic and autograd in place of Eigen and backward passes
// of its own. It has the same flags, batches and export.
#include "common/lm/torch_memory.hpp"
#include "common/lm/torch_network.hpp"
#include "common/lm/train.hpp"
#include "common/program.hpp"
#include "gpt/training/job.hpp"
#include "gpt/training/sample.hpp"
#include "torch_gpt/gpt2.hpp"

namespace torch_gpt {
namespace {

class Network final : public lm::TorchNetwork<Gpt2, gpt::Network> {
 public:
  using TorchNetwork::TorchNetwork;

  std::vector<float> predict(const zerort::Scope& /*whole_model*/,
                             std::span<const lm::Token> tokens) override {
    // The caller's scope already holds every weight, so this one needs no peer.
    const auto scope = trainer_.gather_all();
    const torch::NoGradGuard no_gradients;
    const Tensor last = model_.encode(tensor_of(tokens).unsqueeze(0))[0][-1];
    const Tensor logits = model_.lm_head->score(last).to(at::kCPU, at::kFloat);
    return {logits.const_data_ptr<float>(), logits.const_data_ptr<float>() + logits.numel()};
  }
};

}  // namespace
}  // namespace torch_gpt

int main(int argc, char** argv) {
  lm::reuse_tensor_memory();
  example::Program program("torch_gpt", "Trains or fine-tunes a GPT-2 that is a LibTorch module.");
  gpt::Options options;
  options.add_to(program);
  return program.run(argc, argv, [&](zerort::World& world, zerort::Config& config) {
    if (config.tensor_parallel_size() > 1) {
      throw zerort::InputError("tensor_parallel.autotp_size must be 1; only gpt splits its layers");
    }
    const gpt::Job job(world, config, options);
    torch_gpt::Network network(world, job, job.architecture);
    if (!lm::train(world, job, network)) return;
    job.result.write(world, network);
    gpt::print_sample(world, job, network);
  });
}
