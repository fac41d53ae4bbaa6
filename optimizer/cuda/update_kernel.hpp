// The fused update, in the form that device/cuda/grid.hpp describes.
#pragma once

#include "optimizer/cuda/encoded_octets.hpp"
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
    typename Warp::template Each<Octet<float>> first{};
    typename Warp::template Each<Octet<float>> second{};
    Warp::each(
        [&](int lane) { update(task, {block, lane, task.count}, first[lane], second[lane]); });
    // The second goes first, since the first may be measured by it.
    if constexpr (OneRule::kMoments > 1) {
      store_moments<Warp>(second, task.moments[1], task.moment_encodings[1], second, task.rounding,
                          block, task.count);
    }
    if constexpr (OneRule::kMoments > 0) {
      store_moments<Warp>(first, task.moments[0], task.moment_encodings[0], second, task.rounding,
                          block, task.count);
    }
  }

 private:
  // All the loads come first, so that they are in flight together.
  ZERORT_KERNEL void update(const UpdateTask& task, const LaneOfBlock& at, Octet<float>& first,
                            Octet<float>& second) const {
    Octet<float> sums = load<float>(task.sum, at.place);
    Octet<float> masters = load_masters(task.master, task.master_encoding, task.weights, at);
    if constexpr (OneRule::kMoments > 1)
      second = load_moments(task.moments[1], task.moment_encodings[1], second, at);
    if constexpr (OneRule::kMoments > 0)
      first = load_moments(task.moments[0], task.moment_encodings[0], second, at);

    ZERORT_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      float moments[kMostMoments] = {first.at[i], second.at[i]};
      const float gradient = sums.at[i] * gradient_factor;
      if constexpr (kFindsDirection<OneRule>) {
        sums.at[i] = rule.direction(masters.at[i], gradient, moments);
      } else {
        rule.apply(masters.at[i], gradient, moments);
      }
      first.at[i] = moments[0];
      second.at[i] = moments[1];
    }

    if constexpr (kFindsDirection<OneRule>) {
      store(sums, task.sum, at.place);
    } else if (task.master_encoding.plain()) {
      store(masters, task.master, at.place);
      if (task.weights != nullptr) store_floats(masters, task.weights, task.type, at.place);
    } else {
      store_masters(masters, task.master, task.master_encoding, task.weights, task.rounding, at);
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
