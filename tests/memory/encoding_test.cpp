// Each encoding by itself, on every instruction set.
#include "memory/state/encoding.hpp"

#include <hwy/targets.h>

#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "tests/support/check.hpp"

namespace zerort::test {
namespace {

using Kind = Encoding::Kind;
using Values = std::vector<float>;
using Patterns = std::vector<std::uint32_t>;

/// Blocks with their own memory. `squares` are those that a relative moment is measured by.
struct Blocks {
  Blocks(Kind kind, std::int64_t elements, const Values& squares = {})
      : encoding{DType::f32, kind},
        count(elements),
        data(encoding.bytes(count)),
        base(encoding.base() ? encoding.base()->bytes(count) : 0) {
    if (kind == Kind::relative_moment) Encoded{base.data(), *encoding.base()}.encode(squares);
  }

  Encoded encoded() { return {data.data(), encoding, base.data()}; }
  Values round_trip(const Values& values, Rounding rounding = {}) {
    cpu::encode(encoded(), values.data(), count, rounding);
    Values decoded(count);
    encoded().decode(0, decoded);
    return decoded;
  }
  std::uint16_t weight(std::int64_t i) const {
    return reinterpret_cast<const std::uint16_t*>(base.data())[i];
  }

  Encoding encoding;
  std::int64_t count;
  std::vector<std::byte> data;
  std::vector<std::byte> base;
};

template <class Body>
void on_each_instruction_set(const Body& body) {
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    CAPTURE(hwy::TargetName(target));
    body();
  }
  hwy::SetSupportedTargetsForTest(0);
}

bool identical(const Values& a, const Values& b) {
  return std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0;
}

/// The masters that come back changed, or whose weight is not their rounding. A NaN's weight is a
/// NaN, and is BFloat16's own for the two that x86 and Arm arithmetic make.
std::int64_t split_mistakes(const Patterns& patterns) {
  Values masters(patterns.size());
  std::memcpy(masters.data(), patterns.data(), patterns.size() * sizeof(float));
  Blocks blocks(Kind::split_master, std::ssize(masters));
  std::int64_t mistakes = identical(blocks.round_trip(masters), masters) ? 0 : 1;
  for (std::int64_t i = 0; i < blocks.count; ++i) {
    const bool has_payload = std::isnan(masters[i]) && (patterns[i] >> 16 & 0x7FFF) != 0x7FC0;
    const bool right = has_payload ? (blocks.weight(i) & 0x7FFF) > 0x7F80
                                   : blocks.weight(i) == BFloat16(masters[i]).bits;
    mistakes += right ? 0 : 1;
  }
  return mistakes;
}

/// Each block has its own size and spread, from the denormal to the huge, and some zeros.
Values varied(unsigned seed, bool positive) {
  std::mt19937 random(seed);
  Values values(200 * kBlock + 45);
  int top = 0;
  int spread = 1;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (i % kBlock == 0) {
      top = static_cast<int>(random() % 190) - 145;
      spread = 1 << random() % 8;
    }
    const float sign = positive || random() % 2 == 0 ? 1 : -1;
    const float mantissa = 1 + static_cast<float>(random() % 65536) / 65536;
    values[i] = random() % 9 == 0
                    ? 0
                    : sign * std::ldexp(mantissa, top - static_cast<int>(random() % spread));
  }
  return values;
}

Values normal(unsigned seed, std::size_t count) {
  std::mt19937 random(seed);
  std::normal_distribution<float> distribution;
  Values values(count);
  for (float& value : values) value = distribution(random);
  return values;
}

constexpr std::array kCompactKinds = {Kind::compact_master, Kind::signed_moment,
                                      Kind::relative_moment, Kind::squares};

}  // namespace

TEST_CASE("split masters keep every bit around each weight, and weights are their rounding") {
  Patterns patterns;
  for (const std::uint32_t low : {0U, 1U, 0x7FFFU, 0x8000U, 0x8001U, 0xFFFFU}) {
    for (std::uint32_t upper = 0; upper < 1 << 16; ++upper) patterns.push_back(upper << 16 | low);
  }
  patterns.insert(patterns.end(), {0x3F808000, 0x3F818000, 0xFF800001});  // A short last block.
  on_each_instruction_set([&] { CHECK(split_mistakes(patterns) == 0); });
}

TEST_CASE("split masters keep all 2^32 values", "[.exhaustive]") {
  Patterns patterns(1 << 16);
  std::int64_t mistakes = 0;
  for (std::uint32_t upper = 0; upper < 1 << 16; ++upper) {
    std::iota(patterns.begin(), patterns.end(), upper << 16);
    mistakes += split_mistakes(patterns);
  }
  CHECK(mistakes == 0);
}

TEST_CASE("a weight that a program has zeroed leaves a master of next to nothing") {
  Blocks blocks(GENERATE(Kind::split_master, Kind::compact_master), 300);
  Values masters = blocks.round_trip(normal(6, 300));
  std::ranges::fill(blocks.base, std::byte{0});
  blocks.encoded().decode(0, masters);
  CHECK(std::ranges::all_of(masters, [](float master) { return std::abs(master) < 1e-38F; }));
}

TEST_CASE("compact values have the same bits on every instruction set, and encode to themselves") {
  const Kind kind = GENERATE(from_range(kCompactKinds));
  const Rounding rounding = GENERATE(Rounding{}, Rounding::stochastic(7, 3));
  CAPTURE(kind, rounding.stride);
  Values values = varied(1, kind == Kind::squares);
  values[300] = INFINITY;
  values[400] = NAN;
  Blocks blocks(kind, std::ssize(values), varied(2, true));
  const Values decoded = blocks.round_trip(values, rounding);
  const std::vector<std::byte> stored = blocks.data;
  on_each_instruction_set([&] {
    CHECK(identical(blocks.round_trip(values, rounding), decoded));
    CHECK((blocks.data == stored));
    CHECK(identical(blocks.round_trip(decoded), decoded));
  });
}

TEST_CASE("a compact master has 16 bits of precision, and its weight is its rounding") {
  const Values masters = normal(3, 50'000);
  Blocks blocks(Kind::compact_master, std::ssize(masters));
  for (const Rounding rounding : {Rounding{}, Rounding::stochastic(1, 1)}) {
    const Values decoded = blocks.round_trip(masters, rounding);
    double worst = 0;
    int wrong_weights = 0;
    for (std::int64_t i = 0; i < blocks.count; ++i) {
      worst = std::max(worst, std::abs(1 - static_cast<double>(decoded[i]) / masters[i]));
      wrong_weights += blocks.weight(i) != BFloat16(decoded[i]).bits ? 1 : 0;
      if (rounding.nearest())
        wrong_weights += blocks.weight(i) != BFloat16(masters[i]).bits ? 1 : 0;
    }
    CHECK(worst <= 0x1p-15);
    CHECK(wrong_weights == 0);
  }
}

TEST_CASE(
    "a square is never rounded to zero, and within 2^-63 of its block's top it is kept to an "
    "eighth") {
  Values squares(32);
  for (int i = 0; i < 32; ++i) squares[i] = std::ldexp(1.3F, -3 * i);
  const Values decoded = Blocks(Kind::squares, 32).round_trip(squares);
  for (int i = 0; i < 32; ++i) {
    CAPTURE(i);
    CHECK((3 * i < 63 ? std::abs(decoded[i] / squares[i] - 1) <= 0.125 : decoded[i] > squares[i]));
  }
}

TEST_CASE("a denormal square stays above zero") {
  const Values decoded =
      Blocks(Kind::squares, 4)
          .round_trip({1e-45F, 1e-41F, 1e-30F, 0}, Rounding::stochastic(GENERATE(1, 2, 3), 1));
  CHECK(decoded[0] > 0);
  CHECK(decoded[1] > 0);
  CHECK(decoded[3] == 0);
}

TEST_CASE("blocks of zero bytes, which moments start as, are zeros") {
  Values values(kBlock, 1);
  Blocks(GENERATE(Kind::signed_moment, Kind::relative_moment, Kind::squares), kBlock,
         Values(kBlock))
      .encoded()
      .decode(0, values);
  CHECK(values == Values(kBlock));
}

TEST_CASE("over many updates, stochastic rounding is right on average") {
  const Kind kind = GENERATE(from_range(kCompactKinds));
  CAPTURE(kind);
  constexpr int kUpdates = 400;
  Values squares = normal(4, kBlock);
  for (float& square : squares) square = 0.1F + square * square;
  const Values values = kind == Kind::squares ? squares : normal(5, kBlock);
  Blocks blocks(kind, kBlock, squares);
  std::vector<double> bias(kBlock);
  double single = 0;
  for (int update = 0; update < kUpdates; ++update) {
    const Values decoded = blocks.round_trip(values, Rounding::stochastic(9, update));
    for (int i = 0; i < kBlock; ++i) {
      bias[i] += (static_cast<double>(decoded[i]) - values[i]) / kUpdates;
      single += std::abs(decoded[i] - values[i]) / kUpdates;
    }
  }
  double left = 0;
  for (const double each : bias) left += std::abs(each);
  // First moments have independent errors, which leave about a twentieth.
  const bool random = kind == Kind::signed_moment || kind == Kind::relative_moment;
  CHECK(left < single / (random ? 12 : 50));
}

}  // namespace zerort::test
