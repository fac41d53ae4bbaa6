#include "internals.hpp"

#include "base/config/resolution.hpp"
#include "checkpoint/directory.hpp"
#include "checkpoint/reader.hpp"
#include "runtime/runtime.hpp"

namespace zerort::python {

CheckpointSummary summarize_checkpoint(const std::filesystem::path& path) {
  checkpoint::Reader reader(checkpoint::require_checkpoint(path));
  const checkpoint::Manifest& manifest = reader.manifest();
  return {reader.path(), manifest.progress, manifest.samples, reader.shared_bytes()};
}

std::pair<std::int64_t, std::int64_t> batch_sizes(const Config& config, int ranks) {
  const BatchSizes sizes = resolve_batch(resolve(config).settings, ranks);
  return {sizes.micro_batch_size, sizes.micro_batches};
}

void restore_loss_scale(Engine& engine, double scale, std::int64_t clean_steps,
                        std::int64_t hysteresis) {
  Runtime& runtime = Runtime::of(engine);
  const Call call(runtime);
  runtime.loss_scaler.restore({scale, clean_steps, hysteresis});
}

}  // namespace zerort::python
