#include "common/lm/options.hpp"

#include <fmt/core.h>

namespace lm {

void Options::add_to(example::Program& program, std::int64_t usual_context) {
  program.option("--model", model, "A Hugging Face folder to fine-tune");
  program.option("--tokens", tokens, "The data for --model, from scripts/prepare_model.py");
  program.option("--steps", steps, "Optimizer steps");
  program.option("--context", context,
                 fmt::format("Tokens in a sequence (default: {})", usual_context), 1);
  program.option("--seed", seed, "Chooses the batches, and all else that is random");
  program.option("--metrics", metrics, "A file to get a JSON line for each step");
  program.option("--export", export_folder, "A folder to get the model, for transformers to load");
  program.option("--checkpoints", checkpoints,
                 "A folder to resume from and to save in, also on SIGTERM or Ctrl-C");
  program.option("--save-every", save_every,
                 fmt::format("Steps between checkpoints (default: {})", steps_per_save()), 1);
}

void Options::check() const {
  if (save_every != 0 && checkpoints.empty()) {
    throw zerort::InputError("--save-every needs --checkpoints, the folder to save in");
  }
}

}  // namespace lm
