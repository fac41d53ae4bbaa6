#include "gpt/training/job.hpp"

#include <fmt/core.h>

#include <functional>

#include "gpt/training/export.hpp"
#include "gpt/training/pretrained.hpp"

namespace gpt {
namespace {

Architecture architecture_from_flags(const Options& options) {
  Architecture architecture;
  if (options.run.context != 0) architecture.positions = options.run.context;
  if (options.layers != 0) architecture.layers = options.layers;
  if (options.heads != 0) architecture.heads = options.heads;
  if (options.width != 0) architecture.width = options.width;
  architecture.inner_width = 4 * architecture.width;
  return architecture;
}

/// The engine would refuse c_attn's slices too, but in terms of their shape and not of the keys.
void check_optimizer(const zerort::Config& config) {
  if (config.tensor_parallel_size() == 1 || config.get("optimizer.type") != "Muon") return;
  throw zerort::InputError(fmt::format(
      "optimizer.type is Muon and tensor_parallel.autotp_size is {}, but Muon cannot take c_attn "
      "once its queries, keys and values are split; change one of the two",
      config.tensor_parallel_size()));
}

lm::Corpus read_corpus(const Options& options, const Architecture& architecture) {
  if (!options.run.tokens.empty()) return lm::Corpus::from_tokens(options.run.tokens);
  if (architecture.vocabulary != kBytes) {
    throw zerort::InputError(fmt::format(
        "{} does not read bytes; give it --tokens, a file that scripts/prepare_model.py makes",
        options.run.model));
  }
  return options.data.empty() ? lm::Corpus::from_project() : lm::Corpus::from_text(options.data);
}

}  // namespace

Job::Job(const zerort::World& world, const zerort::Config& given_config, const Options& flags)
    : lm::Job(given_config, flags.run) {
  flags.check();
  check_optimizer(config);
  if (options.model.empty()) {
    architecture = architecture_from_flags(flags);
    initializer = random_initializer(architecture, options.seed);
  } else {
    const Pretrained pretrained(options.model);
    architecture = pretrained.architecture();
    initializer = std::bind_front(&Pretrained::read, pretrained);
    if (!options.tokens.empty()) vocabulary = Vocabulary(options.model);
  }
  architecture.check(config.tensor_parallel_size());
  description = fmt::format("GPT-2 with {:.2f}M parameters (layers {}, heads {}, width {})",
                            static_cast<double>(architecture.parameters()) / 1e6,
                            architecture.layers, architecture.heads, architecture.width);
  context = choose_context(Architecture{}.positions, architecture.positions);
  corpus = read_corpus(flags, architecture);
  corpus.check(context, architecture.vocabulary);
  const std::int64_t few_lines = architecture.vocabulary == kBytes ? 300 : 32;
  sample = flags.sample >= 0 ? flags.sample : few_lines;
  result = describe_export(*this);
  prepare_outputs(world);
}

}  // namespace gpt
