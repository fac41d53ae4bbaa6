// What standing in for DeepSpeed needs of the engine, and its public API does not offer.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <zerort/engine.hpp>

namespace zerort::python {

/// What a checkpoint says of its run, which can be read with no engine.
struct CheckpointSummary {
  std::filesystem::path path;
  Progress progress;
  std::optional<std::int64_t> samples;
  std::string shared_bytes;
};

/// Of the checkpoint that load_checkpoint() would take.
CheckpointSummary summarize_checkpoint(const std::filesystem::path& path);

/// The samples in a micro-batch, and the micro-batches in a step over all ranks.
std::pair<std::int64_t, std::int64_t> batch_sizes(const Config& config, int ranks);

/// As a checkpoint's load does it, so a fixed scale stays. The same on every rank.
void restore_loss_scale(Engine& engine, double scale, std::int64_t clean_steps,
                        std::int64_t hysteresis);

}  // namespace zerort::python
