#include "gpt/training/options.hpp"

#include <fmt/core.h>

#include "gpt/training/architecture.hpp"

namespace gpt {

void Options::add_to(example::Program& program) {
  const Architecture usual;
  program.option("--data", data, "A text file, read as bytes (default: zerort's own text)");
  program.option("--steps", steps, "Optimizer steps");
  program.option("--metrics", metrics, "A file to get a JSON line for each step");
  program.option("--layers", layers, fmt::format("Blocks (default: {})", usual.layers), 1);
  program.option("--heads", heads, fmt::format("Attention heads (default: {})", usual.heads), 1);
  program.option("--width", width, fmt::format("Embedding size (default: {})", usual.width), 1);
  program.option("--context", context,
                 fmt::format("Tokens in a sequence (default: {})", usual.positions), 1);
  program.option("--seed", seed, "Chooses the initial weights, the batches and the sample");
  program.option("--sample", sample, "Tokens to sample at the end (default: a few lines)");
  program.option("--model", model, "A Hugging Face GPT-2 folder to fine-tune");
  program.option("--tokens", tokens, "The data for --model, from scripts/prepare_gpt2.py");
  program.option("--export", export_folder, "A folder to get the model, for transformers to load");
  program.option("--checkpoints", checkpoints,
                 "A folder to resume from and to save in, also on SIGTERM or Ctrl-C");
  program.option("--save-every", save_every,
                 fmt::format("Steps between checkpoints (default: {})", steps_per_save()), 1);
}

void Options::check() const {
  if (!data.empty() && !tokens.empty()) {
    throw zerort::InputError("--data and --tokens both name the training data; give one");
  }
  if (save_every != 0 && checkpoints.empty()) {
    throw zerort::InputError("--save-every needs --checkpoints, the folder to save in");
  }
  if (!tokens.empty() && model.empty()) {
    throw zerort::InputError("--tokens needs --model, the folder whose vocabulary they are in");
  }
  if (!model.empty() && (layers != 0 || heads != 0 || width != 0)) {
    throw zerort::InputError("--model has its own sizes; leave out --layers, --heads and --width");
  }
}

}  // namespace gpt
