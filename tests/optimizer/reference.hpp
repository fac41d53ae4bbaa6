// The optimizers in float64, on whole tensors, as DeepSpeed's documentation and source define them.
// It shares no code with the library.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace zerort::test {

using Doubles = std::vector<double>;

struct Recipe {
  std::string type;
  double lr = 0;
  double weight_decay = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double momentum = 0.95;
  double min_coeff = 0.01;
  double max_coeff = 10;
  bool bias_correction = true;
};

struct ReferenceTensor {
  Doubles p;
  /// For Muon.
  std::vector<std::int64_t> extents = {};
  Doubles m = Doubles(p.size());
  Doubles v = Doubles(p.size());
  int t = 0;

  void update(const Recipe& recipe, const Doubles& g);
};

double norm_of(const Doubles& values);

}  // namespace zerort::test
