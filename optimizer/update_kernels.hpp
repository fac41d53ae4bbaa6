#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "optimizer/matrix_kernels.hpp"
#include "optimizer/rule.hpp"
#include "zerort/view.hpp"

namespace zerort {

struct UpdateTask {
  /// Written only by a rule that finds a direction: see kFindsDirection.
  float* sum;
  float* master;
  float* moments[kMostMoments];
  /// Gets the new master, rounded to `type`. May be null.
  void* weights;
  DType type;
  std::int64_t count;
};

class UpdateKernels {
 public:
  virtual ~UpdateKernels() = default;

  /// One pass over each task, in which the gradient is `sum * gradient_factor`.
  virtual void update(const Rule& rule, float gradient_factor, std::vector<UpdateTask> tasks,
                      Stream stream) = 0;
  /// Only Muon asks for them, since it may load a large library. Null where there are none.
  virtual std::unique_ptr<MatrixKernels> open_matrices() { return nullptr; }
};

}  // namespace zerort
