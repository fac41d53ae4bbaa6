// The arithmetic of each encoding, for one value. The SIMD and CUDA loops are both made from it, so
// it has no branch that a vector could not take. Narrow integers are widened as their type says,
// and stored as a word's low bits.
//
// Decoded values encode to themselves. So state can be read and written back, or loaded through
// FP32, and goes on to the same bits.
#pragma once

#include <bit>
#include <cstdint>

#include "memory/state/encoding.hpp"

namespace zerort::codes {

using Word = std::uint32_t;

inline constexpr Word kMagnitude = 0x7FFFFFFF;
inline constexpr Word kInfinity = 0x7F800000;

ZERORT_ARITHMETIC Word bits_of(float value) { return std::bit_cast<Word>(value); }
ZERORT_ARITHMETIC float from_bits(Word bits) { return std::bit_cast<float>(bits); }
ZERORT_ARITHMETIC std::int32_t signed_of(Word word) { return static_cast<std::int32_t>(word); }
// By value: a vectoriser may take std::min's references for a choice between two loads.
template <class T>
ZERORT_ARITHMETIC T lesser(T a, T b) {
  return a < b ? a : b;
}
template <class T>
ZERORT_ARITHMETIC T greater(T a, T b) {
  return a < b ? b : a;
}
ZERORT_ARITHMETIC bool is_nan(Word bits) {
  return signed_of(bits & kMagnitude) > signed_of(kInfinity);
}

/// A master as its BF16 weight, and the signed rest of its bits.
struct Halves {
  Word weight;
  Word rest;
};

/// No encoding gives a zero weight a negative rest, which would make a NaN. But a program may have
/// zeroed a weight behind our back, as pruning does.
ZERORT_ARITHMETIC bool is_zero(Word weight) { return (weight & 0x7FFF) == 0; }

/// A master with all its bits. Two kinds need a flag too. A tie may have been rounded either way to
/// an even weight. A NaN keeps its payload in its weight, and its sign in the flag.
namespace split {

// These two are right for all but those kinds.
ZERORT_ARITHMETIC Halves encode_ordinary(Word master) { return {(master + 0x8000) >> 16, master}; }
ZERORT_ARITHMETIC Word decode_ordinary(Halves halves) {
  return (halves.weight << 16) + halves.rest;
}

/// The weight of a NaN whose upper half would read as infinity.
inline constexpr Word kLowPayload = 0xFFC0;

ZERORT_ARITHMETIC Halves encode(Word master, bool& flag) {
  if (is_nan(master)) {
    flag = master > kMagnitude;
    const Word upper = (master & kMagnitude) >> 16;
    return {upper == kInfinity >> 16 ? kLowPayload : upper, master};
  }
  flag = (master & 0x1FFFF) == 0x8000;
  return {encode_ordinary(master).weight - (flag ? 1 : 0), master};
}

ZERORT_ARITHMETIC Word decode(Halves halves, bool flag) {
  if (is_zero(halves.weight) && signed_of(halves.rest) < 0 && !flag) return halves.weight << 16;
  if (!is_nan(halves.weight << 16)) return decode_ordinary(halves) + (flag ? 0x10000 : 0);
  const Word upper = halves.weight == kLowPayload ? kInfinity : halves.weight << 16;
  return (flag ? ~kMagnitude : 0) | upper | (halves.rest & 0xFFFF);
}

}  // namespace split

/// A master with the top 24 of its bits. One that lies halfway between two weights has the larger.
namespace compact {

ZERORT_ARITHMETIC Word decode(Halves halves) {
  const auto kept = static_cast<std::int16_t>(is_zero(halves.weight) ? 0 : 0xFFFF);
  return (halves.weight << 16) + static_cast<std::int16_t>(halves.rest << 8 & kept);
}

/// For users, who expect a master's rounding to even to be its weight.
ZERORT_ARITHMETIC Word past_halfway(Word master) {
  return master + ((master & 0xFFFF) == 0x8000 ? 1 : 0);
}

ZERORT_ARITHMETIC Halves encode(Word master, Word noise) {
  // Rounding could carry a large NaN to zero. Arithmetic makes none that is less than these two.
  const Word capped = lesser<Word>(lesser(signed_of(master), 0x7FC00000), 0xFFC00000);
  const Word rounded = capped + (noise >> 24);
  return {(rounded + 0x8000) >> 16, rounded >> 8};
}

/// With the weight that the master has at full precision.
ZERORT_ARITHMETIC Halves encode_nearest(Word master) {
  const Word exact = is_nan(master) ? 0x7FC00000 : master;
  const Word weight = (exact + 0x7FFF + (exact >> 16 & 1)) >> 16;
  const std::int32_t rest = (signed_of(exact - (weight << 16)) + 0x80) >> 8;
  return {weight, static_cast<Word>(lesser(rest, 127))};
}

}  // namespace compact

/// A sum of squares, as a small float whose block has as many bits of mantissa as its range leaves.
/// Codes count down from a power of two, which is 255. Nothing is rounded to zero, so no step is
/// divided by a square that was rounded away.
namespace squares {

inline constexpr int kFinestShift = 16;
/// Four codes for each power of two. What lies over 63 of them below the top is raised to there.
inline constexpr int kCoarsestShift = 21;

/// A denormal becomes at least one step. Zero wraps round, and stays.
ZERORT_ARITHMETIC Word magnitude_of(float square) {
  const Word magnitude = lesser(bits_of(square) & kMagnitude, kInfinity);
  return greater(magnitude - 1, (1U << kCoarsestShift) - 1) + 1;
}

/// `least` is the smallest magnitude but zero, if there is one.
ZERORT_ARITHMETIC BlockScale scale_for(Word least, Word most) {
  const Word exponent = (most + 0x7FFFFF) >> 23;
  int shift = kFinestShift;
  for (int finer = kFinestShift; finer < kCoarsestShift; ++finer)
    shift += (exponent << 23) - least > 254U << finer ? 1 : 0;
  return {static_cast<std::uint8_t>(exponent), static_cast<std::uint8_t>(shift)};
}

/// What a code lacks of the upper bits of its value.
ZERORT_ARITHMETIC Word offset_of(BlockScale scale) {
  return (Word{scale.exponent} << 23 >> (scale.shift & 31)) - 255;
}

ZERORT_ARITHMETIC Word encode(Word magnitude, BlockScale scale, Word noise) {
  const Word code = ((magnitude + (noise >> (32 - scale.shift))) >> scale.shift) - offset_of(scale);
  return greater(signed_of(code), lesser(signed_of(magnitude), 1));
}

ZERORT_ARITHMETIC Word decode(Word code, BlockScale scale) {
  return code == 0 ? 0 : (code + offset_of(scale)) << (scale.shift & 31);
}

/// Roughly, which serves a unit of measure. That of zero is 2^-64.
ZERORT_ARITHMETIC float root_of(Word magnitude) { return from_bits((magnitude >> 1) + (63 << 23)); }

}  // namespace squares

/// A first moment, in up to 127 steps of a power of two. Its unit is the root of the second moment.
/// Adam's rounding errors are then a small part of every element's own update, however large the
/// gradients beside it are.
namespace linear {

inline constexpr int kFractionBits = 12;
/// The mantissa of 127, and as much more as cutting to kFractionBits takes away. That spares a
/// clamp.
inline constexpr Word kMostSteps = 0x7E000F;
/// Of a step. Times any root, that is still a normal float.
inline constexpr Word kLeastExponent = 127 - 62;

/// What is not finite, or all but, counts as zero and leaves its block alone.
ZERORT_ARITHMETIC Word ratio_of(float moment, float root) {
  const Word ratio = bits_of(moment / root);
  return signed_of(ratio & kMagnitude) <= signed_of(253 << 23 | kMostSteps) ? ratio : 0;
}

/// The least step of which `most` is at most 127, which is just under 2 × 2^6.
ZERORT_ARITHMETIC BlockScale scale_for(Word most) {
  const Word top = (most + (0x7FFFFF - kMostSteps)) >> 23;
  return {static_cast<std::uint8_t>(greater(top, kLeastExponent + 6) - 6), 0};
}

ZERORT_ARITHMETIC Word encode(Word ratio, BlockScale scale, Word noise) {
  const float per_step = from_bits((254 + kFractionBits - Word{scale.exponent}) << 23);
  const auto steps = static_cast<std::int32_t>(from_bits(ratio) * per_step);
  return (steps + (noise >> (32 - kFractionBits))) >> kFractionBits;
}

ZERORT_ARITHMETIC float decode(std::uint8_t code, BlockScale scale, float root) {
  return static_cast<float>(static_cast<std::int8_t>(code)) *
         from_bits(Word{scale.exponent} << 23) * root;
}

}  // namespace linear

/// A moment that has no second one to measure it by, as a sign and a float of seven bits. The
/// further its block's largest value is above the usual one, the fewer of those bits are mantissa.
/// The scale's exponent is that of the least normal value, below which the steps are even.
namespace small_float {

inline constexpr int kFinestShift = 18;
inline constexpr int kCoarsestShift = 21;

/// What is not finite, or all but, counts as zero and leaves its block alone.
ZERORT_ARITHMETIC Word magnitude_of(float moment) {
  const Word magnitude = bits_of(moment) & kMagnitude;
  return signed_of(magnitude) <= 253 << 23 ? magnitude : 0;
}

/// A block's sum of these has the count of its values that are not zero, above the sum of their
/// logarithms.
ZERORT_ARITHMETIC Word tally_of(Word magnitude) {
  return magnitude == 0 ? 0 : (1 << 23) + (magnitude >> 16);
}

/// One bit of mantissa goes where the largest is 4, 8 and 16 powers of two above the geometric
/// mean.
ZERORT_ARITHMETIC int shift_for(Word most, Word tally) {
  const Word gap = (most >> 16) - (tally & 0x7FFFFF) / greater<Word>(tally >> 23, 1);
  return kFinestShift + (gap > 4 << 7 ? 1 : 0) + (gap > 8 << 7 ? 1 : 0) + (gap > 16 << 7 ? 1 : 0);
}

ZERORT_ARITHMETIC BlockScale scale_for(Word most, int shift) {
  const int mantissa_bits = 23 - shift;
  const int top = signed_of((most + (1U << shift) - 1) >> 23);
  // The least step is a normal float.
  const int least_normal = greater(top + 2 - (128 >> mantissa_bits), 1 + mantissa_bits);
  return {static_cast<std::uint8_t>(least_normal), static_cast<std::uint8_t>(shift)};
}

ZERORT_ARITHMETIC Word encode(float moment, BlockScale scale, Word noise) {
  const Word magnitude = magnitude_of(moment);
  const Word normal = Word{scale.exponent} << 23;
  // Below the least normal value, adding that brings the even steps into the mantissa. Above it,
  // adding a value to itself raises the exponent by one.
  const Word wide = bits_of(from_bits(magnitude) + from_bits(greater(magnitude, normal))) - normal;
  return (bits_of(moment) >> 24 & 0x80) | (wide + (noise >> (32 - scale.shift))) >> scale.shift;
}

ZERORT_ARITHMETIC float decode(Word code, BlockScale scale) {
  const Word normal = Word{scale.exponent} << 23;
  const Word wide = (code & 0x7F) << (scale.shift & 31);
  const Word sum = normal + wide;
  const float magnitude =
      from_bits(sum) - from_bits(greater(signed_of(sum - (1 << 23)), signed_of(normal)));
  return from_bits((code & 0x80) << 24 | bits_of(magnitude));
}

}  // namespace small_float
}  // namespace zerort::codes
