// Trains a GPT. model/ has its arithmetic, in Eigen, and training/ its flags and files. The loop is
// in common/lm/.
#include "common/keep_pages.hpp"
#include "common/lm/train.hpp"
#include "common/program.hpp"
#include "gpt/model/transformer.hpp"
#include "gpt/training/job.hpp"
#include "gpt/training/sample.hpp"

int main(int argc, char** argv) {
  example::keep_freed_pages();
  example::Program program("gpt", "Trains a GPT-2 on any text, or fine-tunes a pretrained one.");
  gpt::Options options;
  options.add_to(program);
  return program.run(argc, argv, [&](zerort::World& world, zerort::Config& config) {
    const gpt::Job job(world, config, options);
    const auto network =
        gpt::make_transformer(world, job.config, job.architecture, job.initializer);
    if (!lm::train(world, job, *network)) return;
    job.result.write(world, *network);
    gpt::print_sample(world, job, *network);
  });
}
