// Moving stage 3's shards between where they are kept and the gathered weights.
#include <algorithm>
#include <utility>

#include "memory/state/model_state.hpp"

namespace zerort {

void ModelState::fetch_shards(std::vector<ShardRun> shards, Stream stream) {
  // A kernel could read pinned memory too, but would keep multiprocessors waiting on the bus.
  copy_shards(offloaded_batches(std::move(shards)), /*written=*/false, stream);
}

void ModelState::expect_shards(std::vector<std::vector<ShardRun>> gathers) {
  std::vector<Stager::Batch> ranges;
  for (std::vector<ShardRun>& shards : gathers) {
    for (const auto& batch : offloaded_batches(std::move(shards)))
      ranges.push_back(ranges_of(batch, /*written=*/false));
  }
  shard_stager_->expect(ranges, Side::device);
}

Encoded ModelState::shard(const ShardRun& shard) const {
  const auto [place, offset, encoding] = locate(shard);
  if (place == nullptr) return {};
  return {place->medium() == Medium::device ? place->address(offset) : shard.gathered, encoding};
}

void ModelState::keep_for_group(std::vector<ShardRun> shards, Stream stream) {
  for (ShardRun& shard : shards) shard.of_group = true;
  std::erase_if(shards, [&](const ShardRun& shard) { return locate(shard).place == nullptr; });
  copy_shards(batches_of(std::move(shards)), /*written=*/true, stream);
}

ModelState::Location ModelState::locate(const ShardRun& shard) const {
  if (shard.of_group) return locate_in(stores_[kGroup], shard.piece, shard.first);
  const Location at = locate(Stored::weights, shard.piece, shard.first);
  return at.place != nullptr ? at : locate(Stored::master, shard.piece, shard.first);
}

std::vector<std::vector<ShardRun>> ModelState::offloaded_batches(
    std::vector<ShardRun> shards) const {
  std::erase_if(shards, [&](const ShardRun& shard) {
    const Place* place = locate(shard).place;
    return place == nullptr || place->medium() == Medium::device;
  });
  return batches_of(std::move(shards));
}

// They are all this rank's, under whichever number it gives them.
std::vector<std::vector<ShardRun>> ModelState::batches_of(std::vector<ShardRun> shards) const {
  for (ShardRun& shard : shards) shard.keeper = 0;
  return cut_into_batches(std::move(shards), batch_limits(INT64_MAX));
}

Stager::Batch ModelState::ranges_of(std::span<const ShardRun> shards, bool written) const {
  Stager::Batch ranges;
  for (const ShardRun& shard : shards) {
    const auto [place, offset, encoding] = locate(shard);
    ranges.push_back({place, offset, encoding.bytes(shard.count), !written, written});
  }
  return ranges;
}

void ModelState::copy_shards(const std::vector<std::vector<ShardRun>>& batches, bool written,
                             Stream stream) {
  std::vector<Stager::Batch> ranges(batches.size());
  std::ranges::transform(batches, ranges.begin(),
                         [&](const auto& batch) { return ranges_of(batch, written); });
  Stager& stager = written ? *copy_stager_ : *shard_stager_;
  stager.run(ranges, Side::device, stream, [&](std::size_t batch, auto addresses) {
    auto address = addresses.begin();
    for (const ShardRun& shard : batches[batch]) {
      const Encoding encoding = locate(shard).encoding;
      std::byte* kept = *address++;
      std::byte* gathered = shard.gathered + encoding.bytes(shard.first);
      device_.copy(written ? kept : gathered, written ? gathered : kept,
                   encoding.bytes(shard.count), stream);
    }
  });
}

}  // namespace zerort
