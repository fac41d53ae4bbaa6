#include <algorithm>

#include "memory/state/codes.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "memory/state/encoding_simd.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace zerort::HWY_NAMESPACE {
namespace {

using codes::Word;
using Kind = Encoding::Kind;

template <class Block>
void prefetch_block_ahead(const Block* block, std::int64_t count = 1) {
  for (std::size_t line = 0; line < count * sizeof(Block); line += 64)
    prefetch_ahead(reinterpret_cast<const char*>(block) + line);
}

template <class Body>
void for_each_with_noise(Rounding rounding, const Body& body) {
  Word noise = rounding.first;
  const Word stride = rounding.stride;
#pragma omp simd linear(noise : stride)
  for (int i = 0; i < kBlock; ++i) {
    body(i, noise);
    noise += stride;
  }
}

// Each function here takes one whole block. The compiler makes the vectors, since it can mix lanes
// of 8, 16 and 32 bits in a loop, which Highway's types cannot.

// Ties and NaNs are rare, so a block is first taken to have none.
void decode_split(const SplitBlock& block, const std::uint16_t* weights, float* values) {
  Word largest = 0;
#pragma omp simd reduction(max : largest)
  for (int i = 0; i < kBlock; ++i) {
    const Word master =
        codes::split::decode_ordinary({weights[i], static_cast<Word>(block.low_halves[i])});
    largest = codes::greater(largest, master & codes::kMagnitude);
    values[i] = codes::from_bits(master);
  }
  constexpr std::uint8_t kNoFlags[sizeof block.flags] = {};
  if (largest <= codes::kInfinity && std::ranges::equal(block.flags, kNoFlags)) return;
  for (int i = 0; i < kBlock; ++i) {
    const bool flag = (block.flags[i / 8] >> i % 8 & 1) != 0;
    values[i] = codes::from_bits(
        codes::split::decode({weights[i], static_cast<Word>(block.low_halves[i])}, flag));
  }
}

void encode_split(SplitBlock& block, std::uint16_t* weights, const float* values) {
  Word largest = 0;
  std::int16_t least = 0;
#pragma omp simd reduction(max : largest) reduction(min : least)
  for (int i = 0; i < kBlock; ++i) {
    const Word master = codes::bits_of(values[i]);
    const codes::Halves halves = codes::split::encode_ordinary(master);
    const auto low_half = static_cast<std::int16_t>(halves.rest);
    weights[i] = halves.weight;
    block.low_halves[i] = low_half;
    largest = codes::greater(largest, master & codes::kMagnitude);
    least = codes::lesser(least, low_half);
  }
  std::ranges::fill(block.flags, 0);
  if (largest <= codes::kInfinity && least > INT16_MIN) return;
  for (int i = 0; i < kBlock; ++i) {
    bool flag = false;
    weights[i] = codes::split::encode(codes::bits_of(values[i]), flag).weight;
    block.flags[i / 8] |= (flag ? 1 : 0) << i % 8;
  }
}

void decode_compact(const std::int8_t* rests, const std::uint16_t* weights, float* values) {
#pragma omp simd
  for (int i = 0; i < kBlock; ++i)
    values[i] = codes::from_bits(codes::compact::decode({weights[i], static_cast<Word>(rests[i])}));
}

void encode_compact(std::int8_t* rests, std::uint16_t* weights, const float* values,
                    Rounding rounding) {
  const auto encode_each = [&](const auto& encode) {
    for_each_with_noise(rounding, [&](int i, Word noise) {
      const codes::Halves halves = encode(codes::bits_of(values[i]), noise);
      weights[i] = halves.weight;
      rests[i] = static_cast<std::int8_t>(halves.rest);
    });
  };
  if (rounding.nearest())
    return encode_each([](Word master, Word) { return codes::compact::encode_nearest(master); });
  encode_each([](Word master, Word noise) { return codes::compact::encode(master, noise); });
}

void decode_squares(const MomentBlock& block, float* values) {
  const BlockScale scale = block.scale;
#pragma omp simd
  for (int i = 0; i < kBlock; ++i)
    values[i] = codes::from_bits(codes::squares::decode(block.codes[i], scale));
}

void encode_squares(MomentBlock& block, const float* values, Rounding rounding) {
  alignas(64) Word magnitudes[kBlock];
  Word most = 0;
  Word before_least = ~Word{0};  // Zero wraps round, and is left out.
#pragma omp simd reduction(max : most) reduction(min : before_least)
  for (int i = 0; i < kBlock; ++i) {
    magnitudes[i] = codes::squares::magnitude_of(values[i]);
    most = codes::greater(most, magnitudes[i]);
    before_least = codes::lesser(before_least, magnitudes[i] - 1);
  }
  const BlockScale scale = block.scale = codes::squares::scale_for(before_least + 1, most);
  for_each_with_noise(rounding, [&](int i, Word noise) {
    block.codes[i] = codes::squares::encode(magnitudes[i], scale, noise);
  });
}

void decode_small_floats(const MomentBlock& block, float* values) {
  const BlockScale scale = block.scale;
#pragma omp simd
  for (int i = 0; i < kBlock; ++i) values[i] = codes::small_float::decode(block.codes[i], scale);
}

void encode_small_floats(MomentBlock& block, const float* values, Rounding rounding) {
  Word most = 0;
  Word tally = 0;
#pragma omp simd reduction(max : most) reduction(+ : tally)
  for (int i = 0; i < kBlock; ++i) {
    const Word magnitude = codes::small_float::magnitude_of(values[i]);
    most = codes::greater(most, magnitude);
    tally += codes::small_float::tally_of(magnitude);
  }
  const auto encode_with = [&](int shift) {
    const BlockScale scale = block.scale = codes::small_float::scale_for(most, shift);
    for_each_with_noise(rounding.random(), [&](int i, Word noise) {
      block.codes[i] = codes::small_float::encode(values[i], scale, noise);
    });
  };
  // Values that were decoded must come back, whichever shift their rounding now suggests.
  for (int shift = codes::small_float::kFinestShift;
       rounding.nearest() && shift <= codes::small_float::kCoarsestShift; ++shift) {
    encode_with(shift);
    float decoded[kBlock];
    decode_small_floats(block, decoded);
    if (std::equal(decoded, decoded + kBlock, values)) return;
  }
  encode_with(codes::small_float::shift_for(most, tally));
}

void decode_linear(const MomentBlock& block, const MomentBlock& squares, float* values) {
  const BlockScale scale = block.scale;
  const BlockScale of_squares = squares.scale;
#pragma omp simd
  for (int i = 0; i < kBlock; ++i) {
    const float root =
        codes::squares::root_of(codes::squares::decode(squares.codes[i], of_squares));
    values[i] = codes::linear::decode(block.codes[i], scale, root);
  }
}

void encode_linear(MomentBlock& block, const MomentBlock& squares, const float* values,
                   Rounding rounding) {
  const BlockScale of_squares = squares.scale;
  alignas(64) Word ratios[kBlock];
  Word most = 0;
#pragma omp simd reduction(max : most)
  for (int i = 0; i < kBlock; ++i) {
    const float root =
        codes::squares::root_of(codes::squares::decode(squares.codes[i], of_squares));
    ratios[i] = codes::linear::ratio_of(values[i], root);
    most = codes::greater(most, ratios[i] & codes::kMagnitude);
  }
  const BlockScale scale = block.scale = codes::linear::scale_for(most);
  for_each_with_noise(rounding.random(), [&](int i, Word noise) {
    block.codes[i] = codes::linear::encode(ratios[i], scale, noise);
  });
}

const MomentBlock& squares_under(const Encoded& blocks, std::int64_t index) {
  return static_cast<const MomentBlock*>(blocks.base)[index];
}

HWY_FLATTEN void decode_blocks(const Encoded& blocks, float* values, std::int64_t count) {
  const Kind kind = blocks.encoding.kind;
  for (std::int64_t index = 0; index < count; ++index, values += kBlock) {
    if (!blocks.encoding.extends_weights()) {
      const MomentBlock& block = static_cast<const MomentBlock*>(blocks.data)[index];
      prefetch_block_ahead(&block);
      if (kind == Kind::squares) decode_squares(block, values);
      if (kind == Kind::signed_moment) decode_small_floats(block, values);
      if (kind == Kind::relative_moment) decode_linear(block, squares_under(blocks, index), values);
      continue;
    }
    const auto* weights = static_cast<const std::uint16_t*>(blocks.base) + index * kBlock;
    prefetch_block_ahead(weights, kBlock);
    if (kind == Kind::split_master) {
      const SplitBlock& block = static_cast<const SplitBlock*>(blocks.data)[index];
      prefetch_block_ahead(&block);
      decode_split(block, weights, values);
    } else {
      const auto* rests = static_cast<const std::int8_t*>(blocks.data) + index * kBlock;
      prefetch_block_ahead(rests, kBlock);
      decode_compact(rests, weights, values);
    }
  }
}

HWY_FLATTEN void encode_blocks(const Encoded& blocks, const float* values, std::int64_t count,
                               Rounding rounding) {
  const Kind kind = blocks.encoding.kind;
  for (std::int64_t index = 0; index < count; ++index, values += kBlock) {
    const Rounding here = rounding.from(index * kBlock);
    if (!blocks.encoding.extends_weights()) {
      MomentBlock& block = static_cast<MomentBlock*>(blocks.data)[index];
      if (kind == Kind::squares) encode_squares(block, values, here);
      if (kind == Kind::signed_moment) encode_small_floats(block, values, here);
      if (kind == Kind::relative_moment)
        encode_linear(block, squares_under(blocks, index), values, here);
      continue;
    }
    auto* weights = static_cast<std::uint16_t*>(blocks.base) + index * kBlock;
    if (kind == Kind::split_master) {
      encode_split(static_cast<SplitBlock*>(blocks.data)[index], weights, values);
    } else {
      encode_compact(static_cast<std::int8_t*>(blocks.data) + index * kBlock, weights, values,
                     here);
    }
  }
}

}  // namespace
}  // namespace zerort::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace zerort {

HWY_EXPORT(decode_blocks);
HWY_EXPORT(encode_blocks);

namespace {

/// A last block that is short. It is stored whole, but its values and weights need padding.
struct ShortBlock {
  explicit ShortBlock(const Encoded& last) : stored(last), padded(last) {
    if (last.encoding.extends_weights()) padded.base = weights;
  }

  Encoded stored;
  Encoded padded;
  float values[kBlock] = {};
  std::uint16_t weights[kBlock] = {};
};

}  // namespace

void cpu::decode(const Encoded& blocks, float* values, std::int64_t count) {
  HWY_DYNAMIC_DISPATCH(decode_blocks)(blocks, values, count / kBlock);
  const std::int64_t rest = count % kBlock;
  if (rest == 0) return;
  ShortBlock last(blocks.from(count - rest));
  if (blocks.encoding.extends_weights())
    std::copy_n(static_cast<const std::uint16_t*>(last.stored.base), rest, last.weights);
  HWY_DYNAMIC_DISPATCH(decode_blocks)(last.padded, last.values, 1);
  std::copy_n(last.values, rest, values + count - rest);
}

void cpu::encode(const Encoded& blocks, const float* values, std::int64_t count,
                 Rounding rounding) {
  HWY_DYNAMIC_DISPATCH(encode_blocks)(blocks, values, count / kBlock, rounding);
  const std::int64_t rest = count % kBlock;
  if (rest == 0) return;
  ShortBlock last(blocks.from(count - rest));
  std::copy_n(values + count - rest, rest, last.values);
  HWY_DYNAMIC_DISPATCH(encode_blocks)(last.padded, last.values, 1, rounding.from(count - rest));
  if (blocks.encoding.extends_weights())
    std::copy_n(last.weights, rest, static_cast<std::uint16_t*>(last.stored.base));
}

}  // namespace zerort
#endif
