// How a block of values is stored. codes.hpp has the arithmetic, and docs/compact-state.md the
// reasons.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "base/file_views.hpp"

namespace zerort {

struct SplitBlock {
  std::int16_t low_halves[kBlock];
  /// A bit for each value, the first in the lowest bit.
  std::uint8_t flags[kBlock / 8];
};

struct BlockScale {
  std::uint8_t exponent;  ///< Biased, as a float's.
  std::uint8_t shift;     ///< The bits of a float that a code leaves out, if it is a small float.
};

struct MomentBlock {
  std::uint8_t codes[kBlock];
  BlockScale scale;
  std::uint8_t zeros[6];  ///< A GPU loads eight codes at once.
};

struct Encoding {
  enum class Kind : std::uint8_t {
    plain,            ///< An array of `type`.
    split_master,     ///< SplitBlocks: all that the BF16 weights lack of FP32 masters.
    compact_master,   ///< The eight bits that follow each BF16 weight.
    signed_moment,    ///< MomentBlocks of small floats.
    relative_moment,  ///< MomentBlocks in even steps, over the root of the second moment.
    squares,          ///< MomentBlocks of a sum of squares, in steps that grow with the value.
  };

  DType type = DType::f32;
  Kind kind = Kind::plain;

  ZERORT_ARITHMETIC bool plain() const { return kind == Kind::plain; }
  ZERORT_ARITHMETIC bool extends_weights() const {
    return kind == Kind::split_master || kind == Kind::compact_master;
  }
  /// That of the state without which these blocks mean nothing: the weights, or the second moment.
  std::optional<Encoding> base() const {
    if (extends_weights()) return Encoding{DType::bf16};
    if (kind == Kind::relative_moment) return Encoding{DType::f32, Kind::squares};
    return std::nullopt;
  }
  /// Of `count` values from a block's start. Only plain blocks can be cut short.
  std::int64_t bytes(std::int64_t count) const {
    if (plain()) return bytes_of(type, count);
    if (kind == Kind::compact_master) return blocks_in(count) * kBlock;
    if (kind == Kind::split_master) return blocks_in(count) * std::int64_t{sizeof(SplitBlock)};
    return blocks_in(count) * std::int64_t{sizeof(MomentBlock)};
  }
  bool operator==(const Encoding&) const = default;
};

/// Chooses between the two codes around each value. A value goes up if its fraction of a step and
/// its noise, taken over 2^32, come to one. The default is the nearest code, which only the host's
/// writes use.
struct Rounding {
  std::uint32_t first = 1U << 31;
  std::uint32_t stride = 0;
  std::uint32_t random_first = first;

  /// Right on average. An element's noise goes round by the golden ratio from update to update, so
  /// that the errors of a value that changes slowly cancel far sooner than random ones would.
  static Rounding stochastic(std::uint32_t parameter, std::int64_t update);
  bool nearest() const { return stride == 0; }
  ZERORT_ARITHMETIC std::uint32_t noise(std::int64_t element) const {
    return first + static_cast<std::uint32_t>(element) * stride;
  }
  Rounding from(std::int64_t element) const {
    return {noise(element), stride, random().noise(element)};
  }
  /// With noise that is new at each update. A first moment's next value follows its last rounding
  /// closely, and would be biased by noise that did too.
  ZERORT_ARITHMETIC Rounding random() const { return {random_first, stride}; }
};

/// Blocks where a kernel can reach them. Null where there are none.
struct Encoded {
  void* data = nullptr;
  Encoding encoding;
  /// The blocks of the same elements that Encoding::base() calls for.
  void* base = nullptr;

  /// `first` is a block's start.
  Encoded from(std::int64_t first) const {
    const std::optional<Encoding> of_base = encoding.base();
    return {advance(data, DType::u8, encoding.bytes(first)), encoding,
            of_base ? advance(base, DType::u8, of_base->bytes(first)) : nullptr};
  }

  // On the host. Encoding a master also writes its weights.

  /// Fills a view, leaving out the first `skip` values, which are fewer than a block's.
  void decode(std::int64_t skip, const View& values) const;
  void encode(const ConstView& values) const;
};

namespace cpu {

// The loops beneath those two, for any encoding but a plain one. Call them under StrictFloats.
void decode(const Encoded& blocks, float* values, std::int64_t count);
void encode(const Encoded& blocks, const float* values, std::int64_t count, Rounding rounding);

}  // namespace cpu
}  // namespace zerort
