// The CPU's loops, in every instruction set that this machine has, against plain arithmetic.
#include <hwy/targets.h>

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "comm/cpu/cpu_kernels.hpp"
#include "comm/cpu/loops.hpp"
#include "device/cpu/host_memory.hpp"
#include "tests/support/check.hpp"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace zerort::test {
namespace {

template <class Check>
void on_every_target(const Check& check) {
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    INFO(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    check();
  }
  hwy::SetSupportedTargetsForTest(0);
}

/// A 16-bit float, from its definition.
struct HalfFormat {
  DType type;
  int fraction_bits;
  int bias;

  int infinity() const { return 0x7FFF >> fraction_bits << fraction_bits; }
  /// Infinity's bits count as the next power of two, which is how overflow is rounded.
  double magnitude(int bits) const {
    const int exponent = bits >> fraction_bits;
    const int fraction = bits % (1 << fraction_bits) + (exponent > 0 ? 1 << fraction_bits : 0);
    return std::ldexp(fraction, std::max(exponent, 1) - bias - fraction_bits);
  }
};
constexpr HalfFormat kHalfFormats[] = {{DType::bf16, 7, 127}, {DType::f16, 10, 15}};

template <class T>
View view_as(std::vector<T>& values, DType type) {
  return {values.data(), type, {std::ssize(values)}};
}

/// The index of the first element whose bits differ, or -1.
template <class T>
std::int64_t first_difference(const std::vector<T>& a, const std::vector<T>& b) {
  const auto bytes = std::as_bytes(std::span(a));
  const auto* other = std::as_bytes(std::span(b)).data();
  if (a.empty() || std::memcmp(bytes.data(), other, bytes.size()) == 0) return -1;
  return (std::mismatch(bytes.begin(), bytes.end(), other).first - bytes.begin()) / sizeof(T);
}

std::vector<float> random_floats(std::size_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<float> values(count);
  for (float& value : values) {
    value = std::ldexp(std::normal_distribution<float>()(random), static_cast<int>(random() % 9));
  }
  return values;
}

/// Halves the block again and again, as the norm's definition says.
double folded_squares(std::span<const float> block) {
  std::vector<double> terms(kBlock);
  for (std::size_t i = 0; i < block.size(); ++i) terms[i] = double{block[i]} * block[i];
  for (std::size_t half = kBlock / 2; half > 0; half /= 2) {
    for (std::size_t i = 0; i < half; ++i) terms[i] += terms[i + half];
  }
  return terms[0];
}

template <class Term>
void check_accumulate(std::size_t count, int sources, bool replace) {
  std::vector<std::vector<Term>> terms(sources);
  std::vector<const void*> addresses;
  std::vector<float> sums = random_floats(count, 99);
  std::vector<float> expected = replace ? std::vector<float>(count) : sums;
  for (int source = 0; source < sources; ++source) {
    for (const float value : random_floats(count, source)) terms[source].emplace_back(value);
    for (std::size_t i = 0; i < count; ++i) expected[i] += static_cast<float>(terms[source][i]);
    addresses.push_back(terms[source].data());
  }
  std::vector<double> expected_squares;
  for (std::size_t at = 0; at < count; at += kBlock) {
    const std::size_t length = std::min<std::size_t>(kBlock, count - at);
    expected_squares.push_back(folded_squares(std::span(expected).subspan(at, length)));
  }
  const std::vector<Term> expected_narrow(expected.begin(), expected.end());
  const auto elements = static_cast<std::int64_t>(count);
  CAPTURE(count, sources, replace, name_of(dtype_of<Term>()));
  on_every_target([&] {
    std::vector<float> plain = sums;
    std::vector<float> squared = sums;
    std::vector<double> squares(expected_squares.size());
    cpu::accumulate(addresses, dtype_of<Term>(), {plain.data(), DType::f32, replace}, 0, elements);
    cpu::accumulate(addresses, dtype_of<Term>(),
                    {squared.data(), DType::f32, replace, squares.data()}, 0, elements);
    CHECK(first_difference(plain, expected) == -1);
    CHECK(first_difference(squared, expected) == -1);
    CHECK(first_difference(squares, expected_squares) == -1);
    if (!replace) return;
    std::vector<Term> narrow(count);
    cpu::accumulate(addresses, dtype_of<Term>(), {narrow.data(), dtype_of<Term>()}, 0, elements);
    CHECK(first_difference(narrow, expected_narrow) == -1);
  });
}

double exact_sum_of(const std::vector<double>& terms) {
  ExactSum sum;
  for (const double term : terms) sum.add(term);
  return sum.value();
}

}  // namespace

TEST_CASE("every 16-bit value widens exactly") {
  for (const HalfFormat& format : kHalfFormats) {
    std::vector<std::uint16_t> halves;
    std::vector<std::uint16_t> nans;
    std::vector<float> expected;
    for (int bits = 0; bits < 0x10000; ++bits) {
      const int magnitude = bits & 0x7FFF;
      (magnitude > format.infinity() ? nans : halves).push_back(bits);
      if (magnitude > format.infinity()) continue;
      const double value = magnitude == format.infinity() ? INFINITY : format.magnitude(magnitude);
      expected.push_back(static_cast<float>(bits >= 0x8000 ? -value : value));
    }
    on_every_target([&] {
      std::vector<float> wide(halves.size());
      convert(view_as(halves, format.type), wide);
      CHECK(first_difference(wide, expected) == -1);
      wide.resize(nans.size());
      convert(view_as(nans, format.type), wide);
      CHECK(std::ranges::all_of(wide, [](float value) { return std::isnan(value); }));
    });
  }
}

TEST_CASE("floats on, below and above every tie round to the nearest even 16-bit value") {
  for (const HalfFormat& format : kHalfFormats) {
    std::vector<float> wide;
    std::vector<std::uint16_t> expected;
    const auto add = [&](float value, int bits) {
      wide.insert(wide.end(), {value, -value});
      expected.push_back(bits);
      expected.push_back(bits | 0x8000);
    };
    for (int bits = 0; bits < format.infinity(); ++bits) {
      const auto tie =
          static_cast<float>((format.magnitude(bits) + format.magnitude(bits + 1)) / 2);
      add(static_cast<float>(format.magnitude(bits)), bits);
      add(std::nextafter(tie, 0.0F), bits);
      add(tie, bits + bits % 2);
      add(std::nextafter(tie, INFINITY), bits + 1);
    }
    add(INFINITY, format.infinity());
    add(std::numeric_limits<float>::max(), format.infinity());
    // NaNs whose payload is all in the bits that are dropped, or would carry out of the rest.
    std::vector<std::uint32_t> nans(33, 0x7F800001);
    for (std::size_t i = 1; i < nans.size(); i += 2) nans[i] = 0xFFFFFFFF;
    on_every_target([&] {
      std::vector<std::uint16_t> halves(wide.size());
      convert(wide, view_as(halves, format.type));
      CHECK(first_difference(halves, expected) == -1);
      halves.resize(nans.size());
      convert(view_as(nans, DType::f32), view_as(halves, format.type));
      CHECK(std::ranges::all_of(halves,
                                [&](int bits) { return (bits & 0x7FFF) > format.infinity(); }));
    });
  }
}

TEST_CASE("terms are added left to right in FP32, and blocks are squared in one order") {
  for (const std::size_t count : {0, 1, 15, 65, 256, 600}) {
    for (const int sources : {0, 1, 3}) {
      for (const bool replace : {true, false}) {
        check_accumulate<float>(count, sources, replace);
        check_accumulate<BFloat16>(count, sources, replace);
        check_accumulate<Float16>(count, sources, replace);
      }
    }
  }
}

TEST_CASE("a cast scales in FP32 before it rounds, on any number of threads") {
  const std::vector<float> wide = random_floats(100'003, 1);
  std::vector<Float16> expected;
  expected.reserve(wide.size());
  for (const float value : wide) expected.emplace_back(value * 0.3F);
  CpuDevice device(false);
  for (const int threads : {1, 3}) {
    std::vector<Float16> narrow(wide.size());
    CpuKernels(device, threads)
        .convert({{wide.data(), DType::f32, narrow.data(), DType::f16, std::ssize(wide), 0.3F}},
                 {});
    CHECK(first_difference(narrow, expected) == -1);
  }
}

TEST_CASE("a cast that is streamed past the cache has the same bits, tail included") {
  const std::vector<float> values = random_floats(40'007, 5);
  const std::vector<BFloat16> expected(values.begin(), values.end());
  on_every_target([&] {
    const Buffer aligned = allocate_private(bytes_of(DType::bf16, std::ssize(values)));
    const ConvertTask task{values.data(), DType::f32, aligned.data(), DType::bf16};
    cpu::convert_with(cpu::Stores::streamed, task, 0, std::ssize(values));
    const auto* cast = reinterpret_cast<const BFloat16*>(aligned.data());
    CHECK(first_difference(std::vector(cast, cast + values.size()), expected) == -1);
  });
}

TEST_CASE("an all-reduce's sum replaces every term, and nothing outside its range") {
  constexpr std::int64_t kBegin = kBlock;
  constexpr std::int64_t kEnd = 3001;
  std::vector<std::vector<BFloat16>> terms;
  for (const unsigned seed : {1, 2, 3}) {
    const std::vector<float> values = random_floats(kEnd + 5, seed);
    terms.emplace_back(values.begin(), values.end());
  }
  auto expected = terms;
  for (std::int64_t i = kBegin; i < kEnd; ++i) {
    float sum = 0;
    for (const auto& term : terms) sum += static_cast<float>(term[i]);
    for (auto& each : expected) each[i] = BFloat16(sum);
  }
  on_every_target([&] {
    auto sums = terms;
    void* const buffers[] = {sums[0].data(), sums[1].data(), sums[2].data()};
    cpu::sum_into_all(buffers, DType::bf16, kBegin, kEnd - kBegin);
    for (int rank = 0; rank < 3; ++rank) CHECK(first_difference(sums[rank], expected[rank]) == -1);
  });
}

TEST_CASE("the caller's rounding and denormal modes change nothing, and are left as they were") {
  const std::vector<float> tiny(100'003, 0x1p-140F);
  const std::vector<float> nudge(tiny.size(), 0x1p-30F);
  std::vector<float> denormals = tiny;
  std::vector<float> ones(tiny.size(), 1);
  CpuDevice device(false);
  std::fenv_t original;
  std::fegetenv(&original);
  std::fesetround(FE_UPWARD);
#if defined(__x86_64__)
  constexpr unsigned kFlushDenormals = 0x8040;
  _mm_setcsr(_mm_getcsr() | kFlushDenormals);
  const unsigned mode = _mm_getcsr();
#endif
  const auto count = std::ssize(tiny);
  CpuKernels(device, 2).accumulate(
      {{tiny.data(), DType::f32, count, {denormals.data(), DType::f32, false}},
       {nudge.data(), DType::f32, count, {ones.data(), DType::f32, false}}},
      {});
  const double squares = sum_of_squares(tiny);
#if defined(__x86_64__)
  CHECK(_mm_getcsr() == mode);
#endif
  std::fesetenv(&original);
  CHECK(first_difference(denormals, std::vector<float>(tiny.size(), 0x1p-139F)) == -1);
  CHECK(first_difference(ones, std::vector<float>(tiny.size(), 1)) == -1);
  CHECK(squares == 100'003 * 0x1p-280);
}

TEST_CASE("the sum of squares of BF16 is FP64's, where FP32 would overflow or stall") {
  std::vector<BFloat16> values;
  long double expected = 0;
  for (const float value : random_floats(50'001, 2)) {
    expected += std::pow(static_cast<long double>(float(values.emplace_back(value * 0x1p90F))), 2);
  }
  on_every_target([&] { CHECK(std::abs(sum_of_squares(values) / expected - 1) < 1e-15); });
  values[777] = BFloat16(NAN);
  CHECK(!std::isfinite(sum_of_squares(values)));
  CHECK(sum_of_squares(std::vector<float>()) == 0);
  CHECK_HAS(error_of<InputError>([] { sum_of_squares(std::vector<double>(3)); }), "fp64");
}

TEST_CASE("an exact sum loses no term") {
  std::vector<double> terms(1025, 1);
  terms[0] = 0x1p53;
  CHECK(exact_sum_of(terms) == 0x1p53 + 1024);
  for (int exponent = -1074; exponent <= 1023; ++exponent) {
    const double term = std::ldexp(2 - 0x1p-52, exponent);
    if (exact_sum_of({term}) != term) FAIL_CHECK(term);
  }
  CHECK(exact_sum_of({1, NAN}) == INFINITY);
  CHECK(exact_sum_of({1, INFINITY}) == INFINITY);
}

TEST_CASE("an exact sum is the same in any order and any parts") {
  std::mt19937_64 random(3);
  std::vector<double> terms(5000);
  for (double& term : terms) {
    term = std::ldexp(static_cast<double>(random()), static_cast<int>(random() % 200) - 150);
  }
  const double whole = exact_sum_of(terms);
  CHECK(std::abs(whole / std::accumulate(terms.begin(), terms.end(), 0.0L) - 1) < 4e-16);
  std::ranges::shuffle(terms, random);
  ExactSum parts[3];
  for (const double term : terms) parts[random() % 3].add(term);
  parts[1].carry();
  for (int bin = 0; bin < ExactSum::kBins; ++bin) {
    parts[0].bins[bin] += parts[1].bins[bin] + parts[2].bins[bin];
  }
  CHECK(parts[0].value() == whole);
}

}  // namespace zerort::test
