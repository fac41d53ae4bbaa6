// Short training runs of a small model, with ranks as threads.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

#include "common/lm/files.hpp"
#include "common/lm/train.hpp"
#include "gpt/model/transformer.hpp"
#include "gpt/training/job.hpp"
#include "gpt/training/sample.hpp"
#include "tests/support/check.hpp"
#include "tests/support/metrics.hpp"
#include "tests/support/scratch.hpp"

namespace gpt::test {

using lm::Corpus;
using lm::read_file;
using lm::write_file;
using zerort::test::error_of;
using zerort::test::Scratch;

inline Options small_model() {
  return {.run = {.steps = 5, .context = 8}, .sample = 2, .layers = 2, .heads = 2, .width = 16};
}

inline zerort::Config shipped_config(const std::string& name) {
  return zerort::Config::load(ZERORT_SOURCE_DIR "/configs/" + name);
}

struct Run {
  std::string metrics;
  std::vector<float> weights;

  /// One of the metrics, for each step.
  std::vector<double> column(const std::string& name) const {
    return zerort::test::column_of(metrics, name);
  }
};

/// Does what the program does.
inline Run run(int ranks, const zerort::Config& config, Options options = small_model()) {
  const Scratch scratch;
  options.run.metrics = scratch / "metrics.jsonl";
  Run result;
  zerort::World::run_threads(ranks, [&](zerort::World& world) {
    const Job job(world, config, options);
    const auto network = make_transformer(world, job.config, job.architecture, job.initializer);
    lm::train(world, job, *network);
    job.result.write(world, *network);
    print_sample(world, job, *network);
    for (const zerort::TensorInfo& tensor : job.architecture.tensors()) {
      std::vector<float> values(tensor.shape.elements());
      network->read(tensor.name, zerort::Field::master, values);
      if (world.rank() != 0) continue;
      result.weights.insert(result.weights.end(), values.begin(), values.end());
    }
  });
  result.metrics = read_file(options.run.metrics);
  return result;
}

/// Why the job is refused on one rank.
inline std::string refusal(const Options& options, const zerort::Config& config = {}) {
  return error_of<zerort::InputError>([&] {
    zerort::World::run_threads(1, [&](zerort::World& world) { Job(world, config, options); });
  });
}

}  // namespace gpt::test
