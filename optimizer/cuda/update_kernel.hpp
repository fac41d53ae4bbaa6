// The fused update, in the form that device/cuda/grid.hpp describes.
#pragma once

#include "device/cuda/grid.hpp"
#include "optimizer/update_kernels.hpp"

namespace zerort::gpu {

template <class OneRule>
struct UpdateKernel {
  Batch<UpdateTask> batch;
  OneRule rule;
  float gradient_factor;

  ZERORT_ARITHMETIC std::int64_t blocks() const { return batch.blocks(); }

  template <class Warp>
  ZERORT_KERNEL void run(std::int64_t block) const {
    const UpdateTask& task = batch.find(block);
    Warp::each([&](int lane) { update(task, Place(block, lane, task.count)); });
  }

 private:
  // All the loads come first, so that they are in flight together.
  ZERORT_KERNEL void update(const UpdateTask& task, Place place) const {
    Octet<float> sums = load<float>(task.sum, place);
    Octet<float> weights = load<float>(task.master, place);
    Octet<float> moments[kMostMoments] = {};
    ZERORT_UNROLL
    for (int m = 0; m < kMostMoments; ++m) {
      if (m < OneRule::kMoments) moments[m] = load<float>(task.moments[m], place);
    }

    ZERORT_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      float mine[kMostMoments];
      ZERORT_UNROLL
      for (int m = 0; m < kMostMoments; ++m) mine[m] = moments[m].at[i];
      const float gradient = sums.at[i] * gradient_factor;
      if constexpr (kFindsDirection<OneRule>) {
        sums.at[i] = rule.direction(weights.at[i], gradient, mine);
      } else {
        rule.apply(weights.at[i], gradient, mine);
      }
      ZERORT_UNROLL
      for (int m = 0; m < kMostMoments; ++m) moments[m].at[i] = mine[m];
    }

    ZERORT_UNROLL
    for (int m = 0; m < kMostMoments; ++m) {
      if (m < OneRule::kMoments) store(moments[m], task.moments[m], place);
    }
    if constexpr (kFindsDirection<OneRule>) {
      store(sums, task.sum, place);
    } else {
      store(weights, task.master, place);
      if (task.weights != nullptr) store_floats(weights, task.weights, task.type, place);
    }
  }
};

/// Calls `launch(kernel)` for the kernels that update the tasks.
template <class Launch>
void launch_updates(const Rule& rule, float gradient_factor, std::span<const UpdateTask> tasks,
                    const Launch& launch) {
  in_batches(tasks, [&](const Batch<UpdateTask>& batch) {
    std::visit(
        [&]<class OneRule>(const OneRule& one) {
          launch(UpdateKernel<OneRule>{batch, one, gradient_factor});
        },
        rule);
  });
}

}  // namespace zerort::gpu
