#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "comm/pieces.hpp"
#include "device/device.hpp"

namespace zerort {

/// As much of a reduction as scratch memory holds, where each owner has an equal share.
struct PackedRound {
  struct Piece : ReducePiece {
    std::int64_t start;  ///< Within its owner's share.

    /// A missing gradient is packed as zeros.
    ConvertTask cast_to(void* to, DType to_type, float scale = 1) const {
      if (source == nullptr) return {nullptr, to_type, to, to_type, count};
      return {source, type, to, to_type, count, scale};
    }
  };

  /// Where a piece goes, if its owner has the `index`-th share of `memory`.
  void* place(const Buffer& memory, DType type, std::int64_t index, const Piece& piece) const {
    return advance(memory.data(), type, index * share + piece.start);
  }

  std::vector<Piece> pieces;
  std::int64_t share = 0;
};

inline std::vector<PackedRound> pack_into_rounds(std::span<const ReducePiece> pieces, int owners,
                                                 std::int64_t largest_share) {
  std::vector<PackedRound> rounds;
  std::vector<std::int64_t> packed(owners);
  for (const ReducePiece& piece : pieces) {
    for (std::int64_t done = 0; done < piece.count;) {
      const std::int64_t index = packed[piece.owner] / largest_share;
      const std::int64_t start = packed[piece.owner] % largest_share;
      const std::int64_t count = std::min(piece.count - done, largest_share - start);
      PackedRound& round = index < std::ssize(rounds) ? rounds[index] : rounds.emplace_back();
      round.pieces.push_back({piece.part(done, count), start});
      round.share = std::max(round.share, start + round_up(count, kBlock));
      packed[piece.owner] += round_up(count, kBlock);
      done += count;
    }
  }
  return rounds;
}

}  // namespace zerort
