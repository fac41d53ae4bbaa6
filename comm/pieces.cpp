#include "comm/pieces.hpp"

#include <xxhash.h>

#include <algorithm>

namespace zerort {
namespace {

int receiver_of(const ReducePiece& piece) { return piece.owner; }
int receiver_of(const GatherPiece& piece) { return piece.receiver; }

template <class Piece>
std::uint64_t hash_pieces(const Tag& tag, std::span<const Piece> pieces, std::uint64_t seed) {
  std::uint64_t hash = XXH3_64bits_withSeed(tag.data(), tag.size(), seed);
  for (const Piece& piece : pieces) {
    const std::int64_t fields[] = {piece.count, piece.owner * 256 + static_cast<int>(piece.type),
                                   receiver_of(piece)};
    hash = XXH3_64bits_withSeed(fields, sizeof fields, hash);
  }
  return hash;
}

}  // namespace

std::uint64_t signature_of(const Tag& tag, std::span<const ReducePiece> pieces) {
  return hash_pieces(tag, pieces, 1);
}

std::uint64_t signature_of(const Tag& tag, std::span<const GatherPiece> pieces) {
  return hash_pieces(tag, pieces, 2);
}

TwoShots::TwoShots(void* values, DType type, std::int64_t count, int ranks) {
  const std::int64_t share = round_up(divide_up(count, ranks), kBlock);
  for (int owner = 0; owner * share < count; ++owner) {
    void* slice = advance(values, type, owner * share);
    const std::int64_t elements = std::min(share, count - owner * share);
    reduce.push_back({owner, type, elements, slice, {slice, type}});
    gather.push_back({owner, type, elements, slice, slice, type});
  }
}

}  // namespace zerort
