// Giving the update its tiles, and collectives their sums, wherever the state is kept.
#include <algorithm>
#include <utility>

#include "memory/state/model_state.hpp"

namespace zerort {
namespace {

/// Long enough for a copy to reach a link's speed, or a disk's. The first and the last overlap with
/// nothing.
constexpr std::int64_t kLongestBatch = 4 << 20;
/// The fewest elements that fill whole pages in every encoding.
constexpr std::int64_t kWholePages = 128 << 10;
static_assert(kWholePages / kBlock * sizeof(MomentBlock) % kDiskPage == 0 &&
              kWholePages / kBlock * sizeof(SplitBlock) % kDiskPage == 0);

}  // namespace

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
  const auto batches =
      cut_into_batches(std::move(held), staged ? tile_limits() : BatchLimits{INT64_MAX / 2});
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

void ModelState::with_sums(std::vector<SumRun> sums, Stream stream,
                           const std::function<void(std::span<const SumRun>)>& work) {
  if (offload().sums != Medium::disk) {
    for (SumRun& run : sums) {
      if (run.read || run.written) run.values = sum(run.piece) + run.first;
    }
    if (!sums.empty()) work(sums);
    return;
  }
  auto rounds = cut_into_batches(std::move(sums), tile_limits());
  std::vector<Stager::Batch> ranges(rounds.size());
  std::ranges::transform(rounds, ranges.begin(), [&](const auto& each) { return ranges_of(each); });
  stager_->run(ranges, Side::device, stream, [&](std::size_t round, auto addresses) {
    auto address = addresses.begin();
    for (SumRun& run : rounds[round]) run.values = reinterpret_cast<float*>(*address++);
    work(rounds[round]);
  });
}

void ModelState::expect_sums(std::vector<SumRun> sums) {
  std::vector<Stager::Batch> ranges;
  for (const auto& round : cut_into_batches(std::move(sums), tile_limits()))
    ranges.push_back(ranges_of(round));
  stager_->expect(ranges, Side::device);
}

std::vector<SumRun> ModelState::whole_sum(std::size_t parameter, bool read, bool written) const {
  std::vector<SumRun> runs;
  for (const std::size_t index : plan_.pieces_of(parameter)) {
    if (offload().sums != Medium::disk)
      return {{{index, 0, model_.parameters[parameter].elements()}, read, written}};
    runs.push_back({{index, 0, plan_.pieces()[index].count}, read, written});
  }
  return runs;
}

Stager::Batch ModelState::ranges_of(std::span<const SumRun> sums) const {
  Stager::Batch ranges;
  for (const SumRun& run : sums) {
    const Location at =
        run.read || run.written ? locate(Stored::sum, run.piece, run.first) : Location{};
    ranges.push_back({at.place, at.offset, at.encoding.bytes(run.count), run.read, run.written});
  }
  return ranges;
}

bool ModelState::reaches(Side side, Stored kind) const {
  return std::ranges::all_of(stores_of(kind), [&](const Store& store) {
    return !store.place || store.place->reachable_from(side);
  });
}

// A run then takes whole pages of a buffer, even at a byte for each element.
BatchLimits ModelState::batch_limits(std::int64_t capacity) const {
  const bool on_disk = offload().optimizer == Medium::disk || offload().weights == Medium::disk;
  const std::int64_t cut_at = on_disk ? kWholePages : kDiskPage;
  return {round_up(std::min(capacity, kLongestBatch), cut_at), cut_at, kDiskPage};
}

BatchLimits ModelState::tile_limits() const { return batch_limits(plan_.bucket_elements()); }

void ModelState::allocate_staging(const Allocator& allocator) {
  std::int64_t trained = 0;
  std::int64_t shards_on_disk = 0;
  DType widest_shards = DType::u8;
  for (std::size_t index = 0; index < plan_.pieces().size(); ++index) {
    const Piece& piece = plan_.pieces()[index];
    const DType type = model_.parameters[piece.parameter].type();
    const std::int64_t room = round_up(piece.count, kDiskPage);
    if (layouts_->sums.has(index)) trained += room;
    const bool is_shard =
        layouts_->offloaded_weights.has(index) || layouts_->group_weights.has(index);
    if (!is_shard || offload().weights != Medium::disk) continue;
    shards_on_disk += room;
    if (size_of(type) > size_of(widest_shards)) widest_shards = type;
  }
  std::int64_t staged_kinds = 0;
  for (std::size_t index = 0; index < kStoredKinds + model_.states.size(); ++index) {
    const auto kind = static_cast<Stored>(index);
    if (!reaches(update_side(), kind) || !reaches(Side::device, kind)) ++staged_kinds;
  }
  const Allocate pinned = allocator(MemoryKind::pinned, "offload buffers");
  stager_->reserve(staged_kinds * bytes_of(DType::f32, std::min(trained, tile_limits().capacity)),
                   pinned);
  shard_stager_->reserve(
      bytes_of(widest_shards, std::min(shards_on_disk, batch_limits(INT64_MAX).capacity)), pinned);
}

void ModelState::forget_fetched() {
  stager_->forget();
  shard_stager_->forget();
}

}  // namespace zerort
