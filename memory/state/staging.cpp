// How large the batches of offloaded state are, and the buffers for them.
#include <algorithm>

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
  const std::int64_t shard_bytes =
      bytes_of(widest_shards, std::min(shards_on_disk, batch_limits(INT64_MAX).capacity));
  shard_stager_->reserve(shard_bytes, pinned);
  copy_stager_->reserve(plan_.groups().copies_weights() ? shard_bytes : 0, pinned);
}

void ModelState::forget_fetched() {
  stager_->forget();
  shard_stager_->forget();
}

}  // namespace zerort
