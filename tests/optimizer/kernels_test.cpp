#include <hwy/targets.h>

#include <cmath>
#include <cstring>
#include <random>

#include "optimizer/cpu/cpu_update_kernels.hpp"
#include "optimizer/cpu/tile.hpp"
#include "tests/support/check.hpp"
#include "tests/support/encoded_tasks.hpp"

namespace zerort::test {
namespace {

std::vector<float> random_floats(std::int64_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random() % 2001) / 1000 - 1;
  return values;
}

/// One task's memory, with zeros of both signs and values whose squares are denormal.
struct Operands {
  // Enough for two threads, and with a tail for the scalar loop.
  static constexpr std::int64_t kCount = 257 * kBlock + 13;

  Operands() {
    for (std::int64_t i = 0; i < kCount; ++i) {
      first[i] = std::abs(first[i]);  // Adagrad takes its root.
      second[i] = std::abs(second[i]);
      if (i % 7 == 0) sum[i] = first[i] = second[i] = i % 2 == 0 ? 0.0F : -0.0F;
      if (i % 11 == 0) sum[i] *= 1e-20F;
    }
  }

  /// The rule's own arithmetic, one element at a time.
  template <class OneRule>
  void update_plainly(const OneRule& rule, float factor) {
    for (std::int64_t i = 0; i < kCount; ++i) {
      float moments[] = {first[i], second[i]};
      if constexpr (kFindsDirection<OneRule>) {
        sum[i] = rule.direction(master[i], sum[i] * factor, moments);
      } else {
        rule.apply(master[i], sum[i] * factor, moments);
        weights[i] = BFloat16(master[i]);
      }
      first[i] = moments[0];
      second[i] = moments[1];
    }
  }

  UpdateTask task() {
    return {sum.data(),     master.data(), {first.data(), second.data()},
            weights.data(), DType::bf16,   kCount};
  }

  bool same_bits_as(const Operands& other) const {
    const auto same = [](const auto& a, const auto& b) {
      return std::memcmp(a.data(), b.data(), a.size() * sizeof a[0]) == 0;
    };
    return same(sum, other.sum) && same(master, other.master) && same(first, other.first) &&
           same(second, other.second) && same(weights, other.weights);
  }

  std::vector<float> sum = random_floats(kCount, 1);
  std::vector<float> master = random_floats(kCount, 2);
  std::vector<float> first = random_floats(kCount, 3);
  std::vector<float> second = random_floats(kCount, 4);
  std::vector<BFloat16> weights = std::vector(kCount, BFloat16(0));
};

/// The largest difference from the product in float64, given what the result held before.
double error_of_product(const Product& product, const std::vector<float>& before) {
  using enum Product::Transposed;
  double worst = 0;
  for (std::int64_t at = 0; at < product.rows * product.columns; ++at) {
    const std::int64_t i = at / product.columns;
    const std::int64_t j = at % product.columns;
    double sum = 0;
    for (std::int64_t k = 0; k < product.depth; ++k) {
      const auto a = product.transposed == left ? k * product.rows + i : i * product.depth + k;
      const auto b = product.transposed == right ? j * product.depth + k : k * product.columns + j;
      sum += static_cast<double>(product.left[a]) * product.right[b];
    }
    const double kept = product.keep == 0 ? 0 : product.keep * before[at];
    const double error = std::abs(product.scale * sum + kept - product.result[at]);
    worst = std::isnan(error) ? HUGE_VAL : std::max(worst, error);
  }
  return worst;
}

}  // namespace

TEST_CASE("every rule's kernel has its scalar bits on every instruction set and thread count") {
  using enum OptimizerType;
  const Operands start;
  const OptimizerSettings settings{.type = GENERATE(adam, adamw, sgd, adagrad, lion, lamb, muon),
                                   .lr = 0.01,
                                   .weight_decay = 0.1,
                                   .adam_w_mode = false,
                                   .momentum = GENERATE(0.0, 0.9)};
  const Rule rule = rule_for({settings, 3});
  Operands expected = start;
  std::visit([&](const auto& one) { expected.update_plainly(one, 0.3F); }, rule);
  CHECK(!expected.same_bits_as(start));

  CpuDevice device(false);
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (const int threads : {1, 2}) {
      Operands actual = start;
      CpuUpdateKernels(device, threads).update(rule, 0.3F, {actual.task()}, {});
      CAPTURE(rule.index(), hwy::TargetName(target), threads);
      CHECK(actual.same_bits_as(expected));
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST_CASE("encoded state is updated to the same bytes on every instruction set and thread count") {
  using enum OptimizerType;
  const Rule rule = rule_for({{.type = GENERATE(adamw, sgd, adagrad, lion, lamb, muon)}, 3});
  const bool compact = GENERATE(false, true);
  std::vector<std::byte> start;
  const EncodedTask task(start, rule, compact, Operands::kCount);
  CpuDevice device(false);
  const auto updated = [&](int threads) {
    std::vector<std::byte> bytes = start;
    CpuUpdateKernels(device, threads).update(rule, 0.3F, {task.at(bytes.data())}, {});
    return bytes;
  };
  const std::vector<std::byte> expected = updated(1);
  CHECK((expected != start));
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    CAPTURE(rule.index(), compact, hwy::TargetName(target));
    CHECK((updated(2) == expected));
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST_CASE("matrix products follow float64, with the same bits on any number of threads") {
  using enum Product::Transposed;
  const bool symmetric = GENERATE(false, true);
  const Product::Transposed transposed = GENERATE(neither, left, right);
  if (symmetric && transposed == neither) return;

  // More than one tile each way.
  const std::int64_t rows = 201;
  const std::int64_t columns = symmetric ? rows : 195;
  const std::int64_t depth = 19;
  const std::vector<float> a = random_floats(rows * depth, 1);
  const std::vector<float> b = symmetric ? a : random_floats(depth * columns, 2);
  const std::vector<float> before =
      symmetric ? std::vector(rows * rows, NAN) : random_floats(rows * columns, 3);

  CpuDevice device(false);
  std::vector<float> result = before;
  const Product product{a.data(), b.data(), transposed, result.data(),         rows,
                        columns,  depth,    1.5F,       symmetric ? 0 : -2.0F, symmetric};
  CpuMatrixKernels(device, 1).multiply(product, {});
  CHECK(error_of_product(product, before) < 1e-5);

  const std::vector<float> by_one_thread = result;
  std::ranges::copy(before, result.begin());
  CpuMatrixKernels(device, 3).multiply(product, {});
  CHECK((result == by_one_thread));

  std::ranges::copy(before, result.begin());
  multiply_tile(product, {0, 0, rows, columns});  // What a processor without AVX2 runs.
  CHECK(error_of_product(product, before) < 1e-5);
}

}  // namespace zerort::test
