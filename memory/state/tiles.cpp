// Giving the update its tiles, wherever the state is kept.
#include <algorithm>
#include <utility>

#include "memory/state/model_state.hpp"

namespace zerort {

void ModelState::for_each_tile(std::span<const std::size_t> parameters, const TileAccess& access,
                               Stream stream,
                               const std::function<void(std::span<const Tile>)>& work) {
  last_first_moment_ = {};
  if (!access.writes.empty()) shard_stager_->forget();
  std::vector<PieceRun> held;
  for (const std::size_t parameter : parameters) {
    for (const std::size_t index : plan_.pieces_of(parameter)) {
      const Piece& piece = plan_.pieces()[index];
      if (plan_.holds_state(piece)) held.push_back({index, 0, piece.count});
    }
  }
  const auto at_hand = [&](Stored kind) { return reaches(access.side, kind); };
  const bool staged = !std::ranges::all_of(access.reads, at_hand) ||
                      !std::ranges::all_of(access.writes, at_hand) || !at_hand(Stored::weights);
  const auto batches = cut_into_batches(
      std::move(held), staged
                           ? batch_limits(std::min(plan_.bucket_elements(), access.most_elements))
                           : BatchLimits{INT64_MAX / 2});
  std::vector<Stager::Batch> ranges(batches.size());
  for (std::size_t i = 0; i < batches.size(); ++i) {
    for (const PieceRun& run : batches[i]) list_ranges(run, access, ranges[i]);
  }

  stager_->run(ranges, access.side, stream, [&](std::size_t batch, auto addresses) {
    std::vector<Tile> tiles;
    auto address = addresses.begin();
    for (const PieceRun& run : batches[batch]) {
      std::vector<Encoded>& stored = tiles.emplace_back(Tile{run}).stored;
      for (std::size_t kind = 0; kind < kStoredKinds + model_.states.size(); ++kind)
        stored.push_back({*address++, locate(static_cast<Stored>(kind), run.piece).encoding});
      stored.front() = tiles.back()[holder_of(Stored::master, run.piece)];
    }
    for (const auto& some : cut_into_batches(std::move(tiles), {access.most_elements})) work(some);
  });
}

// One for each kind, in their order.
void ModelState::list_ranges(const PieceRun& run, const TileAccess& access,
                             Stager::Batch& ranges) const {
  const std::size_t first = ranges.size();
  ranges.resize(first + kStoredKinds + model_.states.size());
  const auto range_of = [&](Stored wanted) -> PlaceRange& {
    const Stored kind = holder_of(wanted, run.piece);
    const auto [place, offset, encoding] = locate(kind, run.piece, run.first);
    PlaceRange& range = ranges[first + static_cast<std::size_t>(kind)];
    return range = {place, offset, encoding.bytes(run.count), range.read, range.written};
  };
  for (const Stored kind : access.reads) {
    range_of(kind).read = true;
    if (locate(kind, run.piece).encoding.extends_weights()) range_of(Stored::weights).read = true;
  }
  for (const Stored kind : access.writes) range_of(kind).written = true;
}

}  // namespace zerort
