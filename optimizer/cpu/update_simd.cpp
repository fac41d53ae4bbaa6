#include <utility>

#include "device/cpu/parallel.hpp"
#include "optimizer/cpu/cpu_update_kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optimizer/cpu/update_simd.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace zerort::HWY_NAMESPACE {
namespace {

template <class Access, class WeightAccess = Access, class OneRule>
void update_at(const OneRule& rule, float factor, const UpdateTask& task, std::int64_t at) {
  using Value = typename Access::Value;
  Value weight = Access::get(task.master + at);
  Value moments[kMostMoments] = {};
#pragma GCC unroll 2
  for (int i = 0; i < OneRule::kMoments; ++i) moments[i] = Access::get(task.moments[i] + at);

  const Value gradient = Access::get(task.sum + at) * factor;
  if constexpr (kFindsDirection<OneRule>) {
    Access::put(rule.direction(weight, gradient, moments), task.sum + at);
  } else {
    rule.apply(weight, gradient, moments);
  }

#pragma GCC unroll 2
  for (int i = 0; i < OneRule::kMoments; ++i) Access::put(moments[i], task.moments[i] + at);
  if constexpr (kFindsDirection<OneRule>) return;
  Access::put(weight, task.master + at);
  if (task.weights == nullptr) return;
  if (task.type == DType::bf16) {
    WeightAccess::put(weight, static_cast<BFloat16*>(task.weights) + at);
  } else if (task.type == DType::f16) {
    WeightAccess::put(weight, static_cast<Float16*>(task.weights) + at);
  } else {
    WeightAccess::put(weight, static_cast<float*>(task.weights) + at);
  }
}

// The rule and the task are copies, so the compiler knows that no store changes them.
template <class OneRule>
HWY_FLATTEN void update_with(const OneRule rule, float factor, const UpdateTask task,
                             std::int64_t begin, std::int64_t end) {
  std::int64_t at = begin;
  if (StreamedVectors::suits(task.weights, end - begin)) {
    for (; at + kLanes <= end; at += kLanes) {
      prefetch_ahead(task.sum + at);
      prefetch_ahead(task.master + at);
#pragma GCC unroll 2
      for (int i = 0; i < OneRule::kMoments; ++i) prefetch_ahead(task.moments[i] + at);
      update_at<Vectors, StreamedVectors>(rule, factor, task, at);
    }
    hwy::FlushStream();
  }
  for (; at + kLanes <= end; at += kLanes) update_at<Vectors>(rule, factor, task, at);
  for (; at < end; ++at) update_at<Scalars>(rule, factor, task, at);
}

void update_range(const Rule& rule, float factor, const UpdateTask& task, std::int64_t begin,
                  std::int64_t end) {
  std::visit([&](const auto& one) { update_with(one, factor, task, begin, end); }, rule);
}

}  // namespace
}  // namespace zerort::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace zerort {

HWY_EXPORT(update_range);

void CpuUpdateKernels::update(const Rule& rule, float gradient_factor,
                              std::vector<UpdateTask> tasks, Stream stream) {
  device_.run(stream, [=, this, tasks = std::move(tasks)] {
    for_each_range(tasks, threads_, [&](const UpdateTask& task, auto begin, auto count) {
      HWY_DYNAMIC_DISPATCH(update_range)(rule, gradient_factor, task, begin, begin + count);
    });
  });
}

}  // namespace zerort
#endif
