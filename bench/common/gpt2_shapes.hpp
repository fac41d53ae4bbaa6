#pragma once

#include <cstdint>
#include <string>
#include <vector>
#include <zerort/view.hpp>

namespace bench {

struct TensorShape {
  std::string unit;
  std::string name;
  zerort::Shape shape;
};

/// At 12 layers of width 768: GPT-2 124M's 148 tensors, in 14 units.
inline std::vector<TensorShape> gpt2_shapes(int layers, std::int64_t width) {
  std::vector<TensorShape> tensors = {{"embedding", "wte.weight", {50257, width}},
                                      {"embedding", "wpe.weight", {1024, width}}};
  const auto add = [&](const std::string& unit, const std::string& name,
                       const zerort::Shape& shape) {
    tensors.push_back({unit, name + ".weight", shape});
    tensors.push_back({unit, name + ".bias", {shape.extents().back()}});
  };
  for (int layer = 0; layer < layers; ++layer) {
    const std::string unit = "h." + std::to_string(layer);
    add(unit, unit + ".ln_1", {width});
    add(unit, unit + ".attn.c_attn", {width, 3 * width});
    add(unit, unit + ".attn.c_proj", {width, width});
    add(unit, unit + ".ln_2", {width});
    add(unit, unit + ".mlp.c_fc", {width, 4 * width});
    add(unit, unit + ".mlp.c_proj", {4 * width, width});
  }
  add("ln_f", "ln_f", {width});
  return tensors;
}

}  // namespace bench
