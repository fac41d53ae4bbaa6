#include "torch_llama/training/job.hpp"

#include <fmt/core.h>

#include "common/lm/model_folder.hpp"
#include "torch_llama/training/model_config.hpp"
#include "torch_llama/training/weights.hpp"

namespace llama {
namespace {

double millions_in(const std::vector<zerort::TensorInfo>& tensors) {
  std::int64_t count = 0;
  for (const zerort::TensorInfo& tensor : tensors) count += tensor.shape.elements();
  return static_cast<double>(count) / 1e6;
}

std::string describe_model(const Architecture& sizes, const Lora& lora) {
  std::string text =
      fmt::format("{} with {:.2f}M parameters (layers {}, heads {}, width {})", sizes.family,
                  millions_in(sizes.tensors()), sizes.layers, sizes.heads, sizes.width);
  if (lora.rank == 0) return text;
  return fmt::format("{}, frozen, and {:.2f}M in adapters,", text,
                     millions_in(lora.tensors(sizes)));
}

lm::Export describe_export(const Job& job, zerort::DType type) {
  const lm::Options& options = job.options;
  if (options.export_folder.empty()) return {};
  lm::Export result = job.lora.rank > 0 ? job.lora.describe_export(job.architecture, options.model)
                                        : lm::Export{.files = lm::model_files(options.model, type),
                                                     .tensors = job.architecture.tensors()};
  result.folder = options.export_folder;
  for (zerort::TensorInfo& tensor : result.tensors) tensor.type = type;
  return result;
}

}  // namespace

Job::Job(const zerort::World& world, const zerort::Config& given_config, const Options& flags)
    : lm::Job(given_config, flags.run), lora(flags.lora()) {
  flags.check();
  if (config.tensor_parallel_size() > 1) {
    throw zerort::InputError("tensor_parallel.autotp_size must be 1; only gpt splits its layers");
  }
  architecture = read_architecture(options.model);
  if (lora.rank > architecture.width) {
    throw zerort::InputError(fmt::format("--lora is {}; it must be at most the model's width, {}",
                                         lora.rank, architecture.width));
  }
  const zerort::SafetensorsReader weights = open_weights(options.model, architecture);
  initializer = [weights](const std::string& name, std::span<float> values) {
    weights.read(name, values);
  };
  if (lora.rank > 0) initializer = lora.initializer(initializer, options.seed);
  lasting_flags = fmt::format("{} on a --model with the fingerprint {:08x}", lora.flags(),
                              fingerprint(weights, architecture));
  description = describe_model(architecture, lora);
  context = choose_context(kUsualContext, architecture.positions);
  corpus = lm::Corpus::from_tokens(options.tokens);
  corpus.check(context, architecture.vocabulary);
  result = describe_export(*this, flags.export_type());
  prepare_outputs(world);
}

}  // namespace llama
