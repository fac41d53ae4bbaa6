#pragma once

#include <random>
#include <string>

#include "base/model_spec.hpp"

namespace zerort::test {

/// Up to five units of tensors whose sizes fall around the edges of blocks. Some are frozen, tied,
/// rank-local or FP32.
inline ModelSpec random_model(std::mt19937& random) {
  constexpr std::int64_t kSizes[] = {0, 1, 255, 256, 257, 1000, 4096, 30'001};
  Model model;
  std::vector<Parameter> shared;
  for (auto units = 1 + random() % 5; units > 0; --units) {
    Unit unit = model.add_unit(std::to_string(units));
    const auto name = [&](auto number) {
      return std::to_string(units).append(".").append(std::to_string(number));
    };
    if (!shared.empty() && random() % 3 == 0) unit.tie(name(0), shared[random() % shared.size()]);
    for (auto tensors = random() % 6; tensors > 0; --tensors) {
      ParameterOptions options{.frozen = random() % 5 == 0};
      if (random() % 6 == 0) options.type = DType::f32;
      if (random() % 8 == 0) options.placement = Placement::rank_local;
      const Parameter added = unit.add(name(tensors), {kSizes[random() % 8]}, options);
      if (options.placement == Placement::replicated) shared.push_back(added);
    }
  }
  return ModelSpec::snapshot(model, DType::bf16);
}

}  // namespace zerort::test
