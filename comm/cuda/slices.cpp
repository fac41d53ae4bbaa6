#include "comm/cuda/slices.hpp"

#include "comm/transports/rounds.hpp"

namespace zerort::gpu {

std::vector<std::vector<ReduceSlice>> slice_up(std::span<const ReducePiece> pieces, int ranks,
                                               Lane limits) {
  std::vector<ReducePiece> owned(pieces.begin(), pieces.end());
  for (ReducePiece& piece : owned) piece.owner = piece.owner == kEveryone ? 0 : piece.owner;
  std::vector<std::vector<ReduceSlice>> rounds;
  for (const Round& round : cut_into_rounds<ReducePiece>(owned, ranks, limits)) {
    std::vector<ReduceSlice>& slices = rounds.emplace_back();
    for (const auto& [piece, begin, count, staged_at] : round) {
      slices.push_back({pieces[piece].part(begin, count), staged_at});
    }
  }
  return rounds;
}

}  // namespace zerort::gpu
