// Runs recorded gradients through the engine: a whole training loop, without a model's arithmetic.
#include <cinttypes>
#include <cstdio>
#include <zerort/zerort.hpp>

#include "common/metrics.hpp"
#include "common/program.hpp"
#include "trace.hpp"

namespace {

struct Options {
  std::string trace, out, metrics, save, load;
  std::int64_t steps = -1;
};

struct Layer {
  std::string name;
  zerort::Unit unit;
  zerort::Parameter weight;
};

std::vector<Layer> declare_layers(zerort::Model& model, const Trace& trace) {
  std::vector<Layer> layers;
  for (const zerort::TensorInfo& tensor : trace.parameters()) {
    const auto init = [&](std::span<float> values) { trace.read_initial(tensor.name, values); };
    zerort::Unit unit = model.add_unit(tensor.name);
    layers.push_back({tensor.name, unit, unit.add(tensor.name, tensor.shape, {.init = init})});
  }
  return layers;
}

void run_micro_batch(zerort::Engine& engine, const std::vector<Layer>& layers, const Trace& trace) {
  const std::optional<std::int64_t> k = engine.micro_batch();  // None if this rank is idle.
  for (const Layer& layer : layers) {
    const zerort::Scope scope = engine.forward(layer.unit);  // A model would use scope[weight].
  }
  for (auto layer = layers.rbegin(); layer != layers.rend(); ++layer) {
    const zerort::Scope scope = engine.backward(layer->unit);
    if (!k || !trace.has_gradient(*k, layer->name)) continue;
    zerort::Gradient gradient = engine.gradient(layer->weight, zerort::Fill::uninitialized);
    trace.read_gradient(*k, layer->name, engine.loss_scale(), gradient.view());
    engine.gradient_ready(std::move(gradient));
  }
}

void replay(const zerort::World& world, const zerort::Config& config, const Options& options) {
  const Trace trace(options.trace);
  zerort::Model model;
  const std::vector<Layer> layers = declare_layers(model, trace);
  zerort::Engine engine(world, config, model);
  if (!options.load.empty()) zerort::load_checkpoint(engine, options.load);
  std::optional<zerort::Checkpoints> checkpoints;
  if (!options.save.empty()) checkpoints.emplace(engine, options.save);
  example::Metrics metrics(world, options.metrics, engine.progress().steps);

  // If the trace ends within a step, the rest of that step has no gradients.
  while (engine.progress().micro_batches < trace.micro_batches() &&
         (options.steps < 0 || engine.progress().steps < options.steps)) {
    zerort::StepResult result;
    while (!result.boundary) {
      run_micro_batch(engine, layers, trace);
      result = engine.step();
    }
    metrics.write(result);
  }

  if (checkpoints) checkpoints->save();
  zerort::export_weights(engine, options.out);
  if (const zerort::Progress done = engine.progress(); world.rank() == 0) {
    std::printf("%" PRId64 " steps (%" PRId64 " skipped), %" PRId64
                " micro-batches; the trace has %" PRId64 "\n",
                done.steps, done.skipped_steps, done.micro_batches, trace.micro_batches());
  }
}

}  // namespace

int main(int argc, char** argv) {
  Options options;
  example::Program program("replay", "Runs recorded gradients through zerort.");
  program.required("--trace", options.trace, "Safetensors with init/NAME and grad/K/NAME");
  program.required("--out", options.out, "Gets the FP32 weights, as safetensors");
  program.option("--metrics", options.metrics, "Gets a JSON line for each step");
  program.option("--steps", options.steps, "Stop after this step, if the trace has not ended");
  program.option("--save", options.save, "Save a checkpoint in this directory at the end");
  program.option("--load", options.load, "Go on from the newest checkpoint in this directory");
  return program.run(argc, argv,
                     [&](auto& world, auto& config) { replay(world, config, options); });
}
