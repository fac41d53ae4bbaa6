// Trains a GPT. model/ has its arithmetic, in Eigen, and training/ has everything else.
#if __has_include(<malloc.h>)
#include <malloc.h>
#endif

#include "common/program.hpp"
#include "gpt/model/transformer.hpp"
#include "gpt/training/export.hpp"
#include "gpt/training/job.hpp"
#include "gpt/training/sample.hpp"
#include "gpt/training/train.hpp"

int main(int argc, char** argv) {
#ifdef __GLIBC__
  // Every pass frees and allocates the same large matrices. Keep their pages, which are slow to
  // map.
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
#endif
  example::Program program("gpt", "Trains a GPT-2 on any text, or fine-tunes a pretrained one.");
  gpt::Options options;
  options.add_to(program);
  return program.run(argc, argv, [&](zerort::World& world, zerort::Config& config) {
    const gpt::Job job(world, config, options);
    const auto network =
        gpt::make_transformer(world, job.config, job.architecture, job.initializer);
    if (!gpt::train(world, job, *network)) return;
    gpt::export_model(world, job, *network);
    gpt::print_sample(world, job, *network);
  });
}
