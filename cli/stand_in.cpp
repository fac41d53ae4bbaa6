#include "cli/stand_in.hpp"

#include <algorithm>
#include <string>

#include "base/blocks.hpp"

namespace zerort::cli {
namespace {

constexpr std::int64_t kVocabulary = 50257;
constexpr std::int64_t kPositions = 1024;
constexpr std::int64_t kHeadWidth = 64;

/// 12 at a width of 768, 32 at 4096, and 96 at 12288.
std::int64_t usual_layers(std::int64_t width) {
  return std::max(std::min<std::int64_t>(width / 64, 32), width / 128);
}

}  // namespace

StandIn::StandIn(std::int64_t parameters)
    : vocabulary(std::min(kVocabulary, parameters / (4 * kHeadWidth))) {
  const auto shape_for = [&](std::int64_t tried) {
    width = tried;
    layers = usual_layers(width);
    feed_forward = 0;
    feed_forward = (parameters - count()) / (layers * (2 * width + 1));
  };
  // The widest whose feed-forward width is at least about four times its own.
  std::int64_t widest = 0;
  do {
    widest += kHeadWidth;
    shape_for(widest + kHeadWidth);
  } while (10 * feed_forward >= 39 * width);
  shape_for(widest);
}

Model StandIn::declare(int tensor_ranks) const {
  const auto slice = [&](std::int64_t extent) { return divide_up(extent, tensor_ranks); };
  const ParameterOptions by_rows{.placement = Placement::tensor_sharded};
  const ParameterOptions by_columns{.placement = Placement::tensor_sharded, .split_dimension = 1};
  const auto add_norm = [&](Unit& unit, const std::string& name) {
    unit.add(name + ".weight", {width});
    unit.add(name + ".bias", {width});
  };
  const auto add_block = [&](Unit& unit, const std::string& name, std::int64_t outputs,
                             std::int64_t inputs) {
    add_norm(unit, name + ".norm");
    unit.add(name + ".in.weight", {width, slice(outputs)}, by_columns);
    unit.add(name + ".in.bias", {slice(outputs)}, by_rows);
    unit.add(name + ".out.weight", {slice(inputs), width}, by_rows);
    unit.add(name + ".out.bias", {width});
  };

  Model model;
  Unit embeddings = model.add_unit("embeddings");
  const Parameter tokens = embeddings.add("embed_tokens", {vocabulary, width});
  embeddings.add("embed_positions", {kPositions, width});
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    const std::string name = std::to_string(layer);
    Unit unit = model.add_unit(name);
    add_block(unit, name + ".attention", 3 * width, width);
    add_block(unit, name + ".mlp", feed_forward, feed_forward);
  }
  Unit head = model.add_unit("head");
  add_norm(head, "norm");
  head.tie("lm_head", tokens);
  return model;
}

std::int64_t StandIn::count() const {
  const std::int64_t layer = 4 * width * width + 9 * width + feed_forward * (2 * width + 1);
  return (vocabulary + kPositions + 2) * width + layers * layer;
}

}  // namespace zerort::cli
