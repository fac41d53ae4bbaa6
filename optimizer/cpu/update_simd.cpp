#include <algorithm>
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

/// A run of elements as plain floats. `weights` may be null.
struct Operands {
  float* sum;
  float* master;
  float* moments[kMostMoments];
  void* weights;
  DType type;
};

template <class Access, class WeightAccess = Access, class OneRule>
void update_at(const OneRule& rule, float factor, const Operands& run, std::int64_t at) {
  using Value = typename Access::Value;
  Value weight = Access::get(run.master + at);
  Value moments[kMostMoments] = {};
#pragma GCC unroll 2
  for (int i = 0; i < OneRule::kMoments; ++i) moments[i] = Access::get(run.moments[i] + at);

  const Value gradient = Access::get(run.sum + at) * factor;
  if constexpr (kFindsDirection<OneRule>) {
    Access::put(rule.direction(weight, gradient, moments), run.sum + at);
  } else {
    rule.apply(weight, gradient, moments);
  }

#pragma GCC unroll 2
  for (int i = 0; i < OneRule::kMoments; ++i) Access::put(moments[i], run.moments[i] + at);
  if constexpr (kFindsDirection<OneRule>) return;
  Access::put(weight, run.master + at);
  if (run.weights == nullptr) return;
  if (run.type == DType::bf16) {
    WeightAccess::put(weight, static_cast<BFloat16*>(run.weights) + at);
  } else if (run.type == DType::f16) {
    WeightAccess::put(weight, static_cast<Float16*>(run.weights) + at);
  } else {
    WeightAccess::put(weight, static_cast<float*>(run.weights) + at);
  }
}

template <class WeightAccess, class OneRule>
void update_vectors(const OneRule& rule, float factor, const Operands& run, std::int64_t count) {
  for (std::int64_t at = 0; at + kLanes <= count; at += kLanes) {
    prefetch_ahead(run.sum + at);
    prefetch_ahead(run.master + at);
#pragma GCC unroll 2
    for (int i = 0; i < OneRule::kMoments; ++i) prefetch_ahead(run.moments[i] + at);
    update_at<Vectors, WeightAccess>(rule, factor, run, at);
  }
}

// The rule and the run are copies, so the compiler knows that no store changes them.
template <class OneRule>
HWY_FLATTEN void update_floats(const OneRule rule, float factor, const Operands run,
                               std::int64_t count) {
  if (StreamedVectors::suits(run.weights, count)) {
    update_vectors<StreamedVectors>(rule, factor, run, count);
    hwy::FlushStream();
  } else {
    update_vectors<Vectors>(rule, factor, run, count);
  }
  for (auto at = count - count % kLanes; at < count; ++at)
    update_at<Scalars>(rule, factor, run, at);
}

// State that is encoded is decoded a stretch at a time, which stays in the first cache.
template <class OneRule>
void update_with(const OneRule& rule, float factor, const UpdateTask& task, std::int64_t begin,
                 std::int64_t end) {
  constexpr std::int64_t kStretch = 2 * kBlock;
  constexpr int kFields = 1 + OneRule::kMoments;
  const Encoded fields[] = {{task.master, task.master_encoding, task.weights},
                            {task.moments[0], task.moment_encodings[0], task.moments[1]},
                            {task.moments[1], task.moment_encodings[1]}};
  const bool plain = std::all_of(fields, fields + kFields,
                                 [](const Encoded& field) { return field.encoding.plain(); });
  alignas(64) float decoded[kFields][kStretch];
  for (std::int64_t count = 0; begin < end; begin += count) {
    count = plain ? end - begin : std::min(kStretch, end - begin);
    Encoded here[kFields];
    float* floats[1 + kMostMoments] = {};
    for (int i = 0; i < kFields; ++i) {
      here[i] = fields[i].from(begin);
      floats[i] = here[i].encoding.plain() ? static_cast<float*>(here[i].data) : decoded[i];
      if (!here[i].encoding.plain()) cpu::decode(here[i], decoded[i], count);
    }
    void* weights =
        task.master_encoding.plain() ? advance(task.weights, task.type, begin) : nullptr;
    update_floats(rule, factor,
                  {task.sum + begin, floats[0], {floats[1], floats[2]}, weights, task.type}, count);
    // The second moment goes first, since the first is measured by it.
    for (int i = kFields - 1; i >= (kFindsDirection<OneRule> ? 1 : 0); --i) {
      if (!here[i].encoding.plain())
        cpu::encode(here[i], decoded[i], count, task.rounding.from(begin));
    }
  }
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
