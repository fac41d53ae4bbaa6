// What a collective is asked to move. All ranks list the same pieces, each with its own addresses.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "comm/kernels/kernels.hpp"

namespace zerort {

/// Names a collective, as in "the gather of unit 'h.3'". Ranks that meet with different tags, or
/// different pieces, all fail with both names.
using Tag = std::string;

/// In the place of a rank.
inline constexpr int kEveryone = -1;

/// The owner adds every rank's `source` into `sum`, in rank order.
struct ReducePiece {
  int owner;
  DType type;
  std::int64_t count;
  const void* source;  ///< Null is zeros.
  Sum sum;             ///< Read on the owner only.

  /// `first` is a block's start.
  ReducePiece part(std::int64_t first, std::int64_t elements) const {
    return {owner, type, elements, advance(source, type, first), sum.from(first)};
  }
};

/// The receivers' `destination` gets the owner's `source`, cast to `type`.
struct GatherPiece {
  int owner;
  DType type;
  std::int64_t count;
  void* destination;   ///< Null on a rank that is no receiver.
  const void* source;  ///< Read on the owner only. It may be the destination.
  DType source_type;
  int receiver = kEveryone;  ///< With only one, the two types are the same.
};

/// Memory that has an equal shard for each rank, in rank order.
struct Shards {
  void* data;
  std::int64_t shard_bytes;
};

/// A reduce-scatter as NCCL and MPI define it: equal parts of one buffer, added in the library's
/// own order and rounded to `type` along the way.
struct NativeReduce {
  enum class Op : std::uint8_t { sum, average, premultiplied_sum };

  void* terms;   ///< `count` elements for each rank, in rank order. They may be overwritten.
  void* result;  ///< `count` elements, apart from `terms`.
  DType type;    ///< f32, bf16 or f16.
  std::int64_t count;
  Op op = Op::sum;
  float factor = 1;  ///< What a premultiplied sum multiplies each term by.
};

/// A hash of all that the ranks must agree on.
std::uint64_t signature_of(const Tag& tag, std::span<const ReducePiece> pieces);
std::uint64_t signature_of(const Tag& tag, std::span<const GatherPiece> pieces);

/// An all-reduce in place as its two shots: each rank sums a slice, then all gather the slices.
struct TwoShots {
  TwoShots(void* values, DType type, std::int64_t count, int ranks);

  std::vector<ReducePiece> reduce;
  std::vector<GatherPiece> gather;
};

/// What one owner may have in a round of a collective. `bytes` holds a block of any type.
struct Lane {
  std::int64_t bytes = INT64_MAX;
  int slices = INT32_MAX;
};

}  // namespace zerort
