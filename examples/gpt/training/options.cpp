#include "gpt/training/options.hpp"

#include <fmt/core.h>

#include "gpt/training/architecture.hpp"

namespace gpt {

void Options::add_to(example::Program& program) {
  const Architecture usual;
  run.add_to(program, usual.positions);
  program.option("--data", data, "A text file, read as bytes (default: zerort's own text)");
  program.option("--layers", layers, fmt::format("Blocks (default: {})", usual.layers), 1);
  program.option("--heads", heads, fmt::format("Attention heads (default: {})", usual.heads), 1);
  program.option("--width", width, fmt::format("Embedding size (default: {})", usual.width), 1);
  program.option("--sample", sample, "Tokens to sample at the end (default: a few lines)");
}

void Options::check() const {
  if (!data.empty() && !run.tokens.empty()) {
    throw zerort::InputError("--data and --tokens both name the training data; give one");
  }
  if (!run.tokens.empty() && run.model.empty()) {
    throw zerort::InputError("--tokens needs --model, the folder whose vocabulary they are in");
  }
  if (!run.model.empty() && (layers != 0 || heads != 0 || width != 0)) {
    throw zerort::InputError("--model has its own sizes; leave out --layers, --heads and --width");
  }
}

}  // namespace gpt
