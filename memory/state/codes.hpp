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
  return (halves.weight << 16) + (is_zero(halves.weight) ? 0 : halves.rest << 8);
}

/// For users, who expect a master's rounding to even to be its weight.
ZERORT_ARITHMETIC Word past_halfway(Word master) {
  return master + ((master & 0xFFFF) == 0x8000 ? 1 : 0);
}

ZERORT_ARITHMETIC Word with_one_nan(Word master) { return is_nan(master) ? 0x7FC00000 : master; }

ZERORT_ARITHMETIC Halves encode(Word master, Word noise) {
  const Word rounded = with_one_nan(master) + (noise >> 24);
  return {(rounded + 0x8000) >> 16, rounded >> 8};
}

/// With the weight that the master has at full precision.
ZERORT_ARITHMETIC Halves encode_nearest(Word master) {
  const Word exact = with_one_nan(master);
  const Word weight = (exact + 0x7FFF + (exact >> 16 & 1)) >> 16;
  const std::int32_t rest = (signed_of(exact - (weight << 16)) + 0x80) >> 8;
  return {weight, static_cast<Word>(lesser(rest, 127))};
}

}  // namespace compact

/// A sum of squares, as a small float whose block has as many bits of mantissa as its range leaves.
/// Codes count down from a power of two, which is 255. Only zero and denormals can become zero, so
/// no step is divided by a square that was rounded away.
namespace squares {

inline constexpr int kFinestShift = 16;
/// Four codes for each power of two. What lies over 63 of them below the top is raised to there.
inline constexpr int kCoarsestShift = 21;

ZERORT_ARITHMETIC Word magnitude_of(float square) {
  return lesser(bits_of(square) & kMagnitude, kInfinity);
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

/// A signed moment, in up to 127 steps of a power of two. Its unit is the root of the second
/// moment, or of zero if there is none. Adam's rounding errors are then a small part of every
/// element's own update, however large the gradients beside it are.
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
}  // namespace zerort::codes
