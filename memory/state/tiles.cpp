// Bringing state to the side that works on it. While one batch of tiles is worked on, the next is
// fetched and the last is written back.
#include <algorithm>

#include "memory/state/model_state.hpp"

namespace zerort {

void ModelState::for_each_tile(std::span<const std::size_t> parameters, const TileAccess& access,
                               Stream stream,
                               const std::function<void(std::span<const Tile>)>& work) {
  last_first_moment_ = {};
  const auto at_hand = [&](Stored kind) { return reaches(access.side, kind); };
  const bool staged =
      !std::ranges::all_of(access.reads, at_hand) || !std::ranges::all_of(access.writes, at_hand);
  std::vector<std::vector<Tile>> batches =
      cut(parameters, std::min(access.most_elements, staged ? staged_elements_ : INT64_MAX));
  if (!staged || batches.empty()) {
    for (std::vector<Tile>& batch : batches) {
      acquire(batch, access, {});
      work(batch);
    }
    return;
  }

  for (std::size_t i = 0; i < std::min(staging_.size(), batches.size()); ++i) {
    device_.order(stream, staging_[i].stream);
    acquire(batches[i], access, staging_[i]);
  }
  for (std::size_t i = 0; i < batches.size(); ++i) {
    const StagingBuffers& staging = staging_[i % staging_.size()];
    device_.synchronize(staging.stream);
    work(batches[i]);
    if (access.side == Side::device) device_.order(stream, staging.stream);
    release(batches[i], access, staging);
    if (i + staging_.size() < batches.size())
      acquire(batches[i + staging_.size()], access, staging);
  }
  for (const StagingBuffers& staging : staging_) device_.order(staging.stream, stream);
}

bool ModelState::reaches(Side side, Stored kind) const {
  return std::ranges::all_of(stores_of(kind), [&](const Store& store) {
    return !store.place || store.place->reachable_from(side);
  });
}

void ModelState::allocate_staging(const Allocator& allocator) {
  // Long enough for a copy to reach the link's speed; the first and last overlap with nothing.
  constexpr std::int64_t kLongestBatch = 4 << 20;
  std::int64_t held = 0;
  for (std::size_t index = 0; index < plan_.pieces().size(); ++index) {
    if (layouts_->masters.has(index)) held += round_up(plan_.pieces()[index].count, kBlock);
  }
  staged_elements_ = round_up(std::min({plan_.bucket_elements(), kLongestBatch, held}), kBlock);
  for (StagingBuffers& staging : staging_) {
    for (std::size_t kind = 0; kind < kStoredKinds; ++kind) {
      const auto stored = static_cast<Stored>(kind);
      if (reaches(update_side(), stored) && reaches(Side::device, stored)) continue;
      if (staging.stream == Stream{}) staging.stream = device_.create_stream("offload");
      staging.buffers[kind] =
          allocator(MemoryKind::pinned, "offload buffers")(bytes_of(DType::f32, staged_elements_));
    }
  }
}

std::vector<std::vector<Tile>> ModelState::cut(std::span<const std::size_t> parameters,
                                               std::int64_t batch_elements) const {
  std::vector<std::vector<Tile>> batches;
  std::int64_t room = 0;
  for (const std::size_t parameter : parameters) {
    for (const std::size_t index : plan_.pieces_of(parameter)) {
      const Piece& piece = plan_.pieces()[index];
      const std::int64_t elements = plan_.holds_state(piece) ? piece.count : 0;
      for (std::int64_t first = 0; first < elements;) {
        if (room == 0) {
          batches.emplace_back();
          room = batch_elements;
        }
        const Tile& tile =
            batches.back().emplace_back(Tile{index, first, std::min(elements - first, room)});
        room -= round_up(tile.count, kBlock);
        first += tile.count;
      }
    }
  }
  return batches;
}

void ModelState::acquire(std::span<Tile> tiles, const TileAccess& access,
                         const StagingBuffers& staging) const {
  std::int64_t staged_at = 0;
  for (Tile& tile : tiles) {
    const auto bring = [&](Stored kind, bool fetch) {
      const auto [place, offset, encoding] =
          locate(holder_of(kind, tile.piece), tile.piece, tile.first);
      if (place == nullptr) return;
      const auto slot = static_cast<std::size_t>(kind);
      const bool at_hand = place->reachable_from(access.side);
      void* data = at_hand ? place->address(offset) : staging.buffers[slot].data() + staged_at;
      if (fetch && !at_hand) place->read(offset, encoding.bytes(tile.count), data, staging.stream);
      tile.stored[slot] = {data, encoding};
    };
    for (const Stored kind : access.reads) bring(kind, true);
    if (tile[Stored::master].encoding.extends_weights()) bring(Stored::weights, true);
    for (const Stored kind : access.writes) bring(kind, false);
    staged_at += bytes_of(DType::f32, round_up(tile.count, kBlock));
  }
}

void ModelState::release(std::span<const Tile> tiles, const TileAccess& access,
                         const StagingBuffers& staging) {
  for (const Tile& tile : tiles) {
    for (const Stored kind : access.writes) {
      const auto [place, offset, encoding] = locate(kind, tile.piece, tile.first);
      if (place == nullptr || place->reachable_from(access.side)) continue;
      place->write(offset, encoding.bytes(tile.count), tile[kind].data, staging.stream);
    }
  }
}

}  // namespace zerort
