#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "memory/state/model_state.hpp"
#include "optimizer/matrix_kernels.hpp"
#include "optimizer/rule.hpp"
#include "zerort/view.hpp"

namespace zerort {

/// A run of blocks. It is small, since a GPU's launch carries as many as fit in its arguments.
struct UpdateTask {
  /// Written only by a rule that finds a direction: see kFindsDirection.
  float* sum;
  void* master;
  void* moments[kMostMoments];
  /// Gets the new master, rounded to `type`. May be null, unless it is part of the master.
  void* weights;
  DType type;
  std::int64_t count;
  Encoding master_encoding;
  Encoding moment_encodings[kMostMoments];
  Rounding rounding;
};

inline UpdateTask task_for(const Tile& tile, Rounding rounding = {}) {
  using enum Stored;
  return {static_cast<float*>(tile[sum].data),
          tile[master].data,
          {tile[first_moment].data, tile[second_moment].data},
          tile[weights].data == tile[master].data ? nullptr : tile[weights].data,
          tile[weights].encoding.type,
          tile.count,
          tile[master].encoding,
          {tile[first_moment].encoding, tile[second_moment].encoding},
          rounding};
}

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
